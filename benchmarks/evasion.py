"""`emas` on the evasion game over ZeroMQ, compared with `emas` without evolution and with xcsf."""

import time

import numpy as np
from quality import evaluate_success_rate, run_in_parallel

from common import print_table
from turnlink.bridge import EpisodeStarts, StepRequest
from turnlink.simulator import load_scenario
from turnlink.workflows import load_study, train

SEEDS_BY_LEARNER = {"emas": range(1, 11), "emas-without-evolution": range(1, 11), "xcsf": range(1, 3)}
ACTIONS = np.array([(turn, speed) for turn in (-90, -45, 0, 45, 90) for speed in (0.75, 1)], np.float32)
XCSF_TRAINING_EPISODES = 60_000
XCSF_TEST_EPISODES = 500


def run_emas(learner_name, seed):
    study = load_study("evasion", {"seed": seed})
    start_time = time.perf_counter()
    policy = train(study, learner_name)
    wall_seconds = time.perf_counter() - start_time
    return evaluate_success_rate(study, policy, 1), len(policy.rule_bases[0].selection_weights), wall_seconds


def run_xcsf(seed):
    """Run multi-step XCSF with interval conditions and constant predictions. Each macro-classifier counts as a rule."""
    from xcsf import XCS

    model = XCS(
        x_dim=3,
        y_dim=1,
        n_actions=len(ACTIONS),
        pop_size=800,
        omp_num_threads=1,
        random_state=seed,
        gamma=0.95,
        p_explore=0.3,
        teletransportation=50,
        action={"type": "integer"},
        prediction={"type": "constant"},
        condition={"type": "hyperrectangle_csr", "args": {"min": 0.0, "max": 1.0, "spread_min": 0.2}},
    )
    simulator = load_scenario("evasion").create_simulator(1)

    def run_episode(episode_seed, explore, learn):
        start = EpisodeStarts(np.zeros(1, np.int32), np.array([episode_seed], np.int32), {})
        response = simulator.step(StepRequest(start=start))
        model.init_trial()
        while response.running:
            model.init_step()
            # The conditions cover [0, 1], so the inputs are rescaled to that range.
            observation = (response.running.agents[:, 0].astype(float) + np.array([0, 1, 0])) / [1.3, 2, 1.1]
            action_index = model.decision(observation, explore)
            response = simulator.step(StepRequest(("turn", "speed"), ACTIONS[action_index][:, None].copy()))
            if learn:
                reward = float(response.ended.outcomes[0, 0]) if response.ended else 0.0
                model.update(reward, bool(response.ended))
            model.end_step()
        model.end_trial()
        return response.ended.outcomes[0, 0]

    start_time = time.perf_counter()
    for index in range(XCSF_TRAINING_EPISODES):
        run_episode(seed * 10**6 + index, explore=index % 2 == 0, learn=True)
    wall_seconds = time.perf_counter() - start_time
    successes = [run_episode(2**30 + index, explore=False, learn=False) for index in range(XCSF_TEST_EPISODES)]
    return np.mean(successes), model.pset_size(), wall_seconds


def measure_learner(learner_name, seed):
    """Return the test success rate, the rule count, and the wall seconds of training."""
    return run_xcsf(seed) if learner_name == "xcsf" else run_emas(learner_name, seed)


def main():
    tasks = [(learner_name, seed) for learner_name, seeds in SEEDS_BY_LEARNER.items() for seed in seeds]
    results = run_in_parallel(measure_learner, tasks)
    rows = []
    for learner_name, seeds in SEEDS_BY_LEARNER.items():
        success_rates, rule_counts, wall_seconds = np.array([results[learner_name, seed] for seed in seeds]).T
        success_cells = f"{success_rates.mean():.1%}", f"{success_rates.min():.1%}"
        rule_cells = f"{rule_counts.mean():.0f}", f"{rule_counts.max():.0f}"
        rows.append((learner_name, len(seeds), *success_cells, *rule_cells, f"{wall_seconds.mean():.0f}"))
    print_table(("learner", "seeds", "escapes", "worst seed", "rules", "max rules", "wall s"), rows)


if __name__ == "__main__":
    main()
