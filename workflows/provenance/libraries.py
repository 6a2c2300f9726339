"""The installed Python distributions that determine a result, and their versions."""

import contextlib
import json
import os
import re
import site
import sys
from collections.abc import Collection, Iterable
from functools import cache
from importlib.metadata import PathDistribution, version
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

_NUMERICAL_LIBRARIES = ("numpy", "numba", "scipy", "scikit-learn", "jaxlib", "jax", "optax")
_INSTALLATION_DIRECTORIES = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share", "/usr/local/lib", "/bin", "/sbin", "/lib", "/lib64"),
    *("/etc", "/dev", "/proc", "/sys", "/run", "/var/run", "/var/log", "/var/cache", "/var/spool"),
    *filter(None, map(os.environ.get, ("SYSTEMROOT", "PROGRAMFILES", "PROGRAMFILES(X86)"))),
    *(os.path.join(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("bin", "lib", "Lib", "DLLs")),  # noqa: PTH118
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_INSTALLATION_PREFIXES = tuple(os.path.normcase(directory + os.sep) for directory in _INSTALLATION_DIRECTORIES)

LIBRARY_PREFIX = "the library "
"""The start of a source name whose digest is a version."""


def is_installed_path(path: str) -> bool:
    """Return whether the absolute `path` belongs to the operating system or to this Python installation."""
    return os.path.normcase(path + os.sep).startswith(_INSTALLATION_PREFIXES)


@cache
def get_numerical_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries with which turnlink computes results."""
    return {name: version(name) for name in _NUMERICAL_LIBRARIES} | {"python": "{}.{}".format(*sys.version_info)}


class PythonEnvironment:
    """The distributions of this interpreter and of the environments at `prefixes`, except turnlink."""

    def __init__(self, prefixes: Iterable[Path] = (), search_directories: Iterable[Path] = ()) -> None:
        patterns = ("lib/python*/site-packages", "Lib/site-packages")
        directories = [
            *search_directories,
            *(directory for prefix in prefixes for pattern in patterns for directory in prefix.glob(pattern)),
            *map(Path, (site.getusersitepackages(), *site.getsitepackages())),
        ]
        self._metadata_directories: dict[str, Path] = {}
        for directory in directories:
            for path in sorted(directory.glob("*.dist-info")):
                self._metadata_directories.setdefault(_normalize_name(path.stem.partition("-")[0]), path)
        self._metadata_directories.pop("turnlink", None)

    def list_editable_directories(self) -> list[Path]:
        """Return the directories from which editable installations are imported."""
        directories = []
        for path in self._metadata_directories.values():
            with contextlib.suppress(OSError, ValueError, KeyError):
                origin = json.loads((path / "direct_url.json").read_bytes())
                if origin["dir_info"]["editable"]:
                    project_directory = Path(url2pathname(urlparse(origin["url"]).path))
                    directories += [project_directory, project_directory / "src"]
        return directories

    def get_version(self, distribution_name: str) -> str | None:
        path = self._metadata_directories.get(distribution_name)
        return path.stem.partition("-")[2] if path else None

    def find_versions(self, module_names: Collection[str]) -> dict[str, str]:
        """Return the versions of the distributions that provide `module_names` and of their requirements."""
        third_party_names = set(module_names) - sys.stdlib_module_names - {"turnlink"}
        pending_names = [
            name
            for name, path in self._metadata_directories.items()
            if third_party_names and not third_party_names.isdisjoint(_list_top_level_modules(path))
        ]
        versions = {}
        for name in pending_names:
            if name not in versions and (installed_version := self.get_version(name)):
                versions[name] = installed_version
                pending_names += _list_requirements(self._metadata_directories[name])
        return {LIBRARY_PREFIX + name: versions[name] for name in sorted(versions)}


def _normalize_name(distribution_name: str) -> str:
    return re.sub(r"[-_.]+", "_", distribution_name).lower()


@cache
def _list_top_level_modules(metadata_directory: Path) -> set[str]:
    """Return the modules of a distribution. This is much faster than `importlib.metadata.packages_distributions`."""
    record = PathDistribution(metadata_directory).read_text("RECORD") or ""
    return {*re.findall(r"\n(\w+)[/.]", "\n" + record), metadata_directory.stem.partition("-")[0]}


@cache
def _list_requirements(metadata_directory: Path) -> list[str]:
    distribution = PathDistribution(metadata_directory)
    requirements = (text for text in distribution.requires or () if "extra" not in text.partition(";")[2])
    return [_normalize_name(re.split(r"[^\w.-]", requirement)[0]) for requirement in requirements]
