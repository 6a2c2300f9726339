"""The files in which a training run's progress is stored: a CSV table and a TensorBoard event file."""

import csv
import importlib.util
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...learner.training.progress_row import ProgressRow
from ..tables import to_csv_bytes
from .progress import BEST_POLICY_SUFFIX, EVENT_FILE_NAME


def format_progress_table(rows: Sequence[ProgressRow]) -> bytes:
    return to_csv_bytes(
        {
            "episodes": [row.episodes for row in rows],
            "algorithm": [row.algorithm for row in rows],
            "score": [row.score for row in rows],
            "best_score": [row.best_score for row in rows],
        }
    )


def read_progress_table(path: Path) -> list[ProgressRow]:
    with path.open(encoding="utf-8", newline="") as file:
        return [
            ProgressRow(
                int(row["episodes"]), row["algorithm"], float(row["score"] or "nan"), float(row["best_score"] or "nan")
            )
            for row in csv.DictReader(file)
        ]


def write_event_file(path: Path, rows: Sequence[ProgressRow]) -> None:
    """Write `rows` as TensorBoard scalars, with the episode count as the step. Does nothing without tensorboardX.

    The events have no wall time, so each version of the file is a prefix of the next. It is rewritten in place, because
    TensorBoard keeps it open and continues at its previous offset.
    """
    if not importlib.util.find_spec("tensorboardX"):
        return
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event

    events = [Event(file_version="brain.Event:2")]
    for row in rows:
        values = [{"tag": "score", "simple_value": row.score}, {"tag": "best_score", "simple_value": row.best_score}]
        events.append(Event(step=row.episodes, summary={"value": values}))
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = RecordWriter(str(path.absolute()))
    try:
        for event in events:
            writer.write(event.SerializeToString())
    finally:
        writer.close()


def update_progress_directory(directory: Path) -> None:
    """Match a finished study's other files in `directory` to its tables, which may have come from the job cache."""
    for path in directory.glob(f"*{BEST_POLICY_SUFFIX}"):
        path.unlink()
    for path in directory.glob(f"*/{EVENT_FILE_NAME}"):
        if not path.parent.with_suffix(".csv").exists():
            path.unlink()
    for path in directory.glob("*.csv"):
        with suppress(KeyError, ValueError):  # the file is a user's
            write_event_file(path.with_suffix("") / EVENT_FILE_NAME, read_progress_table(path))
