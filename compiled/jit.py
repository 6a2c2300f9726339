"""The numba decorators: `compile_kernel` for entry points, and `compile_inline` for their subroutines."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np

from ..common.file_locks import acquire_file_lock

type Record = Any
"""One element of a structured array. Compiled code reads and writes its fields as attributes."""

to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
to_uint64: Callable[[Any], int] = np.uint64  # type: ignore[assignment]
"""Casts for compiled code. With an unsigned index, numba omits the wraparound check for negative indices."""

# Kernels do not allocate, so reference counting (`_nrt`) is disabled: it would cost more than an agent's move.
# `fastmath` stays off: it reassociates sums, so an episode's result would depend on its index in the batch.
_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining into the kernels that call it. The result cannot be called from Python."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS)(function))


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as an entry point that Python can call, and cache the machine code on disk.

    numba invalidates its cache only when the file that defines `function` changes. Cache files are named after the
    function, so digests of the sources in its directory and in this package are appended to its `__qualname__`.
    """
    directories = (Path(inspect.getfile(function)).parent, Path(__file__).parent)
    function.__qualname__ += "_" + "".join(_hash_sources(directory) for directory in directories)
    dispatcher = numba.njit(cache=True, **_JIT_OPTIONS)(function)
    # Before numba reads its cache, it imports every module that it can compile, including SciPy, which takes a third
    # of the startup time. Kernels call none of these modules, so the imports are bypassed.
    if load_overload := getattr(dispatcher._cache, "_load_overload", None):
        dispatcher._cache.load_overload = load_overload
    compile_unlocked = dispatcher.compile
    lock_path = Path(dispatcher.stats.cache_path, f"{function.__name__}.lock")

    def compile_with_lock(signature: Any) -> Any:
        """Compile under a file lock: concurrent cache writes could store code under the wrong signature."""
        with acquire_file_lock(lock_path):
            return compile_unlocked(signature)

    dispatcher.compile = compile_with_lock
    return cast(Function, dispatcher)


@cache
def _hash_sources(directory: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.glob("*.py")))).hexdigest()[:10]
