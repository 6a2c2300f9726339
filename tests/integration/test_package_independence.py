"""The learner's source mentions no particular simulator, and the simulators' source no particular method."""

import re

import pytest

from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("package", "forbidden_words"),
    [
        ("learner", {"evasion", "pursuer", "assault", "tau", "alpha"}),
        ("simulator", {"emas", "pareto", "network", "strategy"}),
    ],
    ids=["learner", "simulator"],
)
def test_package_source_omits_names_of_other_package(package, forbidden_words):
    source = " ".join(path.read_text("utf-8").lower() for path in (ROOT / package).rglob("*.py"))
    source = source.replace('"gae_lambda", "tau"', "")  # Stable-Baselines3 has an option of that name too
    assert source
    assert not set(re.findall(r"[a-z_]+", source)) & forbidden_words
