"""Invalidation of cached kernels."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_editing_inlined_function_invalidates_caller_cache(tmp_path):
    (tmp_path / "outer.py").write_text(
        "from turnlink.compiled.jit import compile_kernel\nfrom inner import inner\n"
        "@compile_kernel\ndef outer(): return inner()\nprint(outer())"
    )
    for value in ("1", "22"):
        (tmp_path / "inner.py").write_text(
            f"from turnlink.compiled.jit import compile_inline\n@compile_inline\ndef inner(): return {value}"
        )
        assert subprocess.check_output([sys.executable, "outer.py"], cwd=tmp_path, text=True).strip() == value
