"""The section that lists the study's settings, seed and library versions."""

import re
from typing import Any, override

from ...config.serialization import serialize_study
from ..number_format import format_number
from .base import ReportSection

_MAX_ROWS = 100
_MAX_VALUE_LENGTH = 600
_KEYS_IN_OTHER_SECTIONS = ("name", "scenario", "factors", "design", "learners", "adapt")
_TRAINING_KEYS = ("budget", "cases", "rules", "decide_every")
_PATH_KEYS = ("command", "files", "playing", "baselines", "method", "teacher", "policy", "image")
_HIDDEN_KEYS = ("cwd", "keys", "endpoint", "sha256")
_DIRECTORY_PATTERN = re.compile(r"""(?:[A-Za-z]:)?(?:[^=:;,"']*[\\/])""")


class SettingsSection(ReportSection):
    """The report section that lists the remaining settings, the seed and the library versions.

    Paths are reduced to file names, so that the report does not disclose the host's directory structure.
    """

    name = "settings"
    title = "Settings, seeds and versions"

    @override
    def build_context(self) -> dict[str, Any]:
        study = self.study
        study_dict = serialize_study(study, study.folder)
        excluded_keys = set(_KEYS_IN_OTHER_SECTIONS)
        if study.is_sweep and not study.opponent:
            excluded_keys.update(_TRAINING_KEYS)
        displayed_settings = {key: value for key, value in study_dict.items() if key not in excluded_keys}
        displayed_settings |= {f"learner {name}": settings for name, settings in study_dict.get("learners", {}).items()}
        rows_by_scenario = {}
        for name, settings in study_dict.get("scenario", {}).items():
            squads = {f"squad {squad}": squad_settings for squad, squad_settings in settings.pop("squads", {}).items()}
            rows_by_scenario[name] = _build_setting_rows(settings | squads)
        return {"setting_rows": _build_setting_rows(displayed_settings), "rows_by_scenario": rows_by_scenario}


def _build_setting_rows(settings: dict[str, Any]) -> list[list[str]]:
    """Build a row (key, value) for each of `settings` that is set, truncating long values."""
    rows = []
    for key, value in settings.items():
        if text := _format_setting(value, key in _PATH_KEYS):
            rows.append([key, text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"])
    return rows[:_MAX_ROWS]


def _format_setting(value: Any, is_path: bool, is_nested: bool = False) -> str:
    """Format `value` recursively, giving "" if it is empty. If `is_path`, only file names are kept."""
    if isinstance(value, dict):
        parts = {
            key: _format_setting(item, is_path or key in _PATH_KEYS, True)
            for key, item in value.items()
            if key not in _HIDDEN_KEYS
        }
        text = ", ".join(f"{key}: {item_text}" for key, item_text in parts.items() if item_text)
        return f"({text})" if is_nested and text else text
    if isinstance(value, list):
        return (" " if is_path else ", ").join(_format_setting(item, is_path, True) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return format_number(value, min_digit_count=12)
    return _DIRECTORY_PATTERN.sub("", str(value)) if is_path else str(value)
