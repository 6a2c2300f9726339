"""Rendering of the Jinja templates. All values are HTML-escaped unless they are marked as safe."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from .palette import COLORS


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.globals["COLORS"] = COLORS
    environment.filters["format_count"] = "{:,}".format
    return environment


def render_template(template_name: str, **context: Any) -> str:
    """Render the template at `template_name`, a path relative to this package, with the variables in `context`."""
    return _get_environment().get_template(template_name).render(**context)
