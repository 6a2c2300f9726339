"""The versions that a Dask worker must share with the job, so that its episodes equal those of a local run."""

from collections.abc import Mapping
from functools import cache

from ....bridge.errors import TurnlinkError
from ....common import plugins
from ...config.study import Study
from ...provenance.fingerprints import MISSING, hash_plugin
from ...provenance.libraries import LIBRARY_PREFIX, get_numerical_library_versions
from ...provenance.source_code import hash_source_code, hash_training_code


class VersionMismatchError(TurnlinkError):
    """A Dask worker differs from the job's host, and must run none of its episodes."""


@cache
def get_code_versions() -> dict[str, str]:
    """Return the versions of Python and of the numerical libraries, and a digest of turnlink's code, by name."""
    library_versions = {LIBRARY_PREFIX + name: version for name, version in get_numerical_library_versions().items()}
    return library_versions | {"turnlink's code": hash_training_code() + hash_source_code("simulator")}


def get_plugin_versions(study: Study) -> dict[str, str]:
    """Return digests of the installed policy kinds and views, and of the study's methods, which may define policies."""
    names = [(kind, name) for kind in ("policy kind", "view") for name in plugins.list_plugin_names(kind)]
    installed_methods = set(plugins.list_plugin_names("method")) - {"sb3"}  # `sb3` plays without its libraries
    for learner in study.all_learners:
        if learner.method in installed_methods or plugins.is_file_reference(learner.method):
            names.append(("method", learner.method))
    return {f"the {kind} {name}": hash_plugin(kind, name) for kind, name in names}


def validate_versions(expected_versions: Mapping[str, str], worker_versions: Mapping[str, str]) -> None:
    """Raise VersionMismatchError for the first of `expected_versions` that `worker_versions` lacks or contradicts."""
    for name, expected_version in expected_versions.items():
        worker_version = worker_versions.get(name, MISSING)
        if worker_version == MISSING:
            raise VersionMismatchError(f"{name} is missing there")
        if worker_version != expected_version:
            raise VersionMismatchError(
                f"it has another version of {name}: {worker_version[:16]}, expected {expected_version[:16]}"
            )
