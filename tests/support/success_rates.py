"""Evaluation of trained policies on the built-in scenarios."""

from tests.support.scenarios import play_scenario

EVASION_PARAMETERS = ("turn", "speed")


def compute_success_rate(scenario, policy, episode_count=2000):
    return play_scenario(scenario, episode_count, policy).outcomes["success"].mean()
