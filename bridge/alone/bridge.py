"""Provides `turnlink.bridge` in environments where only the turnlink-bridge distribution is installed.

That distribution installs its files in a separate package, `turnlink_bridge`, because uninstalling one of two
distributions that share files breaks the other. If turnlink is also installed, its package shadows this module.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from turnlink_bridge import *  # type: ignore[import-not-found]  # noqa: F403


def _find_package_spec() -> ModuleSpec | None:
    """Return the spec of an editable turnlink's bridge if there is one, or else of `turnlink_bridge`.

    Python consults the finder of an editable install only after `PathFinder`, which has already found this module.
    """
    for finder in sys.meta_path:
        if finder is not PathFinder and hasattr(finder, "find_spec"):
            spec = finder.find_spec(__name__, [])
            if spec and spec.submodule_search_locations:
                return spec
    return spec_from_file_location(__name__, Path(__file__).parents[1] / "turnlink_bridge" / "__init__.py")


_spec = _find_package_spec()
assert _spec
assert _spec.loader
sys.modules[__name__] = _package = module_from_spec(_spec)
_spec.loader.exec_module(_package)
