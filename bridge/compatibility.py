"""Fallbacks for Python 3.10. The standalone bridge runs in a simulator's environment, which may be that old."""

import inspect
import locale
import sys
from collections.abc import Callable
from typing import Any

__all__ = ["Self", "get_locale_encoding", "get_signature"]

if sys.version_info >= (3, 11):
    from typing import Self
else:
    Self = Any


def get_locale_encoding() -> str:
    """Return the locale's encoding (the ANSI code page on Windows), ignoring Python 3.15's default UTF-8 mode."""
    if sys.version_info >= (3, 11):
        return locale.getencoding()
    return locale.getpreferredencoding(False)


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function` without evaluating deferred annotations, which may use undefined names."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)
