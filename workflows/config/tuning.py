"""The detection of baselines with `tune(...)` markers, which a study also tunes as further baselines."""

from contextlib import suppress
from pathlib import Path

from ...bridge.errors import TurnlinkError
from .study import Study, get_tuned_reference


def list_tunable_baselines(study: Study) -> list[str]:
    """Return the default of `tune_baselines`: the baselines with markers, except one that the main learner tunes."""
    if study.is_sweep:
        return []
    main_reference = study.main_learner and get_tuned_reference(study.learners[study.main_learner])
    return [name for name, path in study.baselines.items() if path != main_reference and _has_markers(Path(path))]


def _has_markers(path: Path) -> bool:
    """Return whether `path` holds typed rules with a marker. `validate_study` reports an unreadable file."""
    with suppress(OSError, TurnlinkError):
        # The parser is slow to import, so search for the keyword first. UTF-16 pads it with zero bytes.
        if path.suffix.lower() == ".txt" and b"tune" in path.read_bytes().replace(b"\0", b"").lower():
            from ...learner.loading.policy_files import read_rule_text

            return bool(read_rule_text(path).markers)
    return False
