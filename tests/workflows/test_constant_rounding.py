"""The rounding of constants for display."""

import numpy as np
import pytest

from turnlink.bridge.protocol.description import Parameter
from turnlink.learner import Constant
from turnlink.learner.policies.base import Signature
from turnlink.learner.policies.mixture import MixturePolicy
from turnlink.workflows.report.constant_rounding import round_constants


def make_constant(parameter, value):
    return Constant(Signature({"x": parameter}), np.array([value], np.float64))


@pytest.mark.parametrize(
    ("parameter", "value", "expected"),
    [
        (Parameter(0, 0, 1), 0.2735245668658489, "0.274"),
        (Parameter(1000, 1000, 1001), 1000.53712, "1000.54"),
        (Parameter(1, 1e-12, 1, "log"), 1.23456e-9, "1.23e-09"),
        (Parameter(0, 0, 0.99999), 0.99998, "0.99999"),
        (Parameter(0, 0, 1e6, whole=True), 123457, "123457"),
        (Parameter(0, 0, 0.12345, choices=(0, 0.12345), labels=("off", "on")), 0.12345, '"on"'),
    ],
)
def test_constant_is_rounded_within_its_domain(parameter, value, expected):
    assert round_constants(make_constant(parameter, value)).lines() == [f"ALWAYS x = {expected}"]


def test_components_of_a_mixture_are_rounded():
    mixture = MixturePolicy([make_constant(Parameter(0, 0, 1), value) for value in (1 / 3, 2 / 3)], [0.5, 0.5])
    assert round_constants(mixture).lines() == ["IF episode.draw < 0.5 THEN x = 0.333", "OTHERWISE x = 0.667"]
