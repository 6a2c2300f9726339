"""Compilation and execution of policies exported as C89."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.support.policies import MIXED_RULES, MIXED_SIGNATURE, make_random_network, query_policy
from turnlink.learner import Constant, Signature, to_c


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
@pytest.mark.parametrize(
    "policy",
    [
        make_random_network(MIXED_SIGNATURE, 3),
        make_random_network(MIXED_SIGNATURE, 0),
        MIXED_RULES,
        Constant(Signature(MIXED_SIGNATURE.outputs)),
    ],
)
def test_exported_c_agrees_with_python(tmp_path, policy):
    (tmp_path / "policy.c").write_text(to_c(policy))
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "policy.c"
        int main(void) {
            float in[3], out[3];
            while (scanf("%f %f %f", in, in + 1, in + 2) == 3) {
                turnlink_policy(in, out);
                printf("%g %g %g ", out[0], out[1], out[2]);
            }
            return 0;
        }""")
    compiler_command = ["cc", "-std=c89", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([*compiler_command, "-DTURNLINK_SELF_TEST", "policy.c", "-o", "vectors"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "vectors", text=True) == "64 vectors, 0 mismatches\n"
    subprocess.run([*compiler_command, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    inputs = np.random.default_rng(5).normal(0, 3, (200, 3)).round(1)
    stdout = subprocess.check_output(tmp_path / "main", input=" ".join(map(str, inputs.ravel())), text=True)
    expected = query_policy(policy, inputs.T[: len(policy.signature.inputs) or 3]).outputs.T.ravel()
    assert np.array(stdout.split(), float) == pytest.approx(expected, rel=1e-4, abs=1e-5)
