"""The handler for files that a job writes only in some cases, and that are therefore not its declared outputs."""

from ....bridge.errors import TurnlinkError
from ..job_context import JobContext


def restore_optional_output(context: JobContext) -> None:
    """Restore the output `file` from the cache entry of the job that wrote the input `producer`."""
    job_cache = context.plan.job_cache
    producer_output = context.get_file_name("producer")
    requested_name = context.get_file_name("file")
    entries = (job_cache.get_latest_entry(job) for job in context.plan.jobs)
    outputs = next(entry.output_digests for entry in entries if entry and producer_output in entry.output_digests)
    if requested_name not in outputs:
        published_names = ", ".join(name for name in outputs if not name.startswith("."))
        raise TurnlinkError(f"the output {requested_name} does not exist; its job wrote only {published_names}")
    job_cache.publish_file(requested_name, job_cache.get_blob_path(outputs[requested_name]).read_bytes())
