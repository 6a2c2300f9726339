"""The default learner compared with Stable-Baselines3, on five Gymnasium environments. Needs the `peers` extra.

The reference for an environment is the algorithm with the highest final return. The default learner's budget is half
of that algorithm's episodes, up to --most-episodes. Stable-Baselines3's results are cached in the directory --kept.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from common import REPOSITORY_ROOT, TURNLINK_EXECUTABLE, print_table, time_command

TEST_EPISODES = 100


def create_linear_schedule(initial_value):
    """Return a Stable-Baselines3 schedule that decays linearly from `initial_value` to zero."""
    return lambda progress_remaining: initial_value * progress_remaining


# The tuned hyperparameters of RL Baselines3 Zoo 2.9.2, from its hyperparams directory. All others have their defaults.
DQN_DEFAULTS = {
    "n_timesteps": 100_000,
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": -1,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256, 256]},
}
HYPERPARAMETERS = {
    "CartPole-v1": {
        "PPO": {
            "n_timesteps": 100_000,
            "n_envs": 8,
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": create_linear_schedule(1e-3),
            "clip_range": create_linear_schedule(0.2),
        },
        "DQN": DQN_DEFAULTS
        | {
            "n_timesteps": 50_000,
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
        },
    },
    "Acrobot-v1": {
        "PPO": {
            "n_timesteps": 1_000_000,
            "n_envs": 16,
            "normalize": True,
            "n_steps": 256,
            "gae_lambda": 0.94,
            "n_epochs": 4,
        },
        "DQN": DQN_DEFAULTS,
    },
    "Pendulum-v1": {
        "SAC": {"n_timesteps": 20_000, "learning_rate": 1e-3},
        "PPO": {
            "n_timesteps": 100_000,
            "n_envs": 4,
            "n_steps": 1024,
            "gamma": 0.9,
            "learning_rate": 1e-3,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
    },
    "LunarLander-v3": {
        "PPO": {
            "n_timesteps": 1_000_000,
            "n_envs": 16,
            "n_steps": 1024,
            "gae_lambda": 0.98,
            "gamma": 0.999,
            "n_epochs": 4,
            "ent_coef": 0.01,
        },
        "DQN": DQN_DEFAULTS,
    },
    "HalfCheetah-v5": {"SAC": {"n_timesteps": 100_000, "learning_starts": 10_000}},  # the Zoo runs ten times longer
}


def run_sb3(environment_id, algorithm, seed):
    """Train with Stable-Baselines3, and return the mean test return with the episodes and CPU seconds of training."""
    import gymnasium
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    hyperparameters = dict(HYPERPARAMETERS[environment_id][algorithm])
    timestep_count = hyperparameters.pop("n_timesteps")
    is_normalized = hyperparameters.pop("normalize", False)
    start_time = time.process_time()
    vector_env = make_vec_env(environment_id, hyperparameters.pop("n_envs", 1), seed)
    training_env = VecNormalize(vector_env) if is_normalized else vector_env
    model = getattr(stable_baselines3, algorithm)("MlpPolicy", training_env, seed=seed, **hyperparameters)
    model.learn(timestep_count)
    cpu_seconds = time.process_time() - start_time

    test_env = gymnasium.make(environment_id)
    total_reward = 0.0
    for episode_index in range(TEST_EPISODES):
        observation, _ = test_env.reset(seed=1_000_000 * seed + episode_index)
        terminated = truncated = False
        while not (terminated or truncated):
            model_input = training_env.normalize_obs(observation) if is_normalized else observation
            action, _ = model.predict(model_input, deterministic=True)
            observation, reward, terminated, truncated, _ = test_env.step(action)
            total_reward += float(reward)
    episode_count = sum(map(len, vector_env.env_method("get_episode_lengths")))
    return {"return": total_reward / TEST_EPISODES, "episodes": episode_count, "seconds": cpu_seconds}


def run_turnlink(environment_id, budget, repeat):
    """Train the default learner over ZeroMQ, and return the same metrics as `run_sb3`.

    The CPU seconds include the simulator's, and the startup of both processes.
    """
    from turnlink.learner import load_policy
    from turnlink.workflows import evaluate, load_study

    settings = {
        "simulator": {"command": ["turnlink", "gymnasium", environment_id]},
        "learners": {"adaptive": "auto"},
        "budget": budget,
    }
    with tempfile.TemporaryDirectory() as directory:
        study_path = Path(directory, "study.yaml")
        policy_path = Path(directory, "policy.json")
        study_path.write_text(json.dumps(settings), encoding="utf-8")
        timing = time_command(TURNLINK_EXECUTABLE, "train", study_path, "--repeat", repeat, "--out", policy_path)
        scores = evaluate(load_study(study_path), {"default": load_policy(policy_path)}, TEST_EPISODES, repeat)["score"]
    return {"return": scores.mean(), "episodes": budget, "seconds": timing.cpu_seconds}


def collect_sb3_runs(environment_id, algorithm, options):
    """Return the metrics for each of `options.seeds`. An uncached seed is run, or skipped if `options.cached_only`."""
    runs = []
    for seed in options.seeds:
        path = options.cache_directory / f"{environment_id}-{algorithm}-{seed}.json"
        if not path.exists() and not options.cached_only:
            path.write_text(json.dumps(run_sb3(environment_id, algorithm, seed)), encoding="utf-8")
        if path.exists():
            runs.append(json.loads(path.read_text(encoding="utf-8")))
    return runs


def compute_mean(runs, metric):
    return float(np.mean([run[metric] for run in runs]))


def format_row(environment_id, learner_name, runs):
    return (
        environment_id,
        learner_name,
        f"{compute_mean(runs, 'return'):.0f}",
        ", ".join(f"{run['return']:.0f}" for run in runs),
        f"{compute_mean(runs, 'episodes'):.0f}",
        f"{compute_mean(runs, 'seconds'):.0f}",
    )


def generate_rows(options):
    for environment_id in options.environments:
        runs_by_algorithm = {}
        for algorithm in HYPERPARAMETERS[environment_id]:
            if algorithm in options.algorithms and (runs := collect_sb3_runs(environment_id, algorithm, options)):
                runs_by_algorithm[algorithm] = runs
                yield format_row(environment_id, algorithm, runs)
        if runs_by_algorithm and not options.only_peers:
            best_runs = max(
                runs_by_algorithm.values(),
                key=lambda runs: (compute_mean(runs, "return"), -compute_mean(runs, "episodes")),
            )
            budget = min(int(compute_mean(best_runs, "episodes") / 2), options.max_episodes)
            turnlink_runs = [run_turnlink(environment_id, budget, repeat) for repeat in options.repeats]
            yield format_row(environment_id, "turnlink", turnlink_runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--environments", nargs="+", default=list(HYPERPARAMETERS), choices=list(HYPERPARAMETERS))
    parser.add_argument("--algorithms", nargs="+", default=["DQN", "PPO", "SAC"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5], help="seeds of Stable-Baselines3")
    parser.add_argument("--repeats", nargs="+", type=int, default=[1, 2, 3, 4, 5], help="repeats of turnlink")
    parser.add_argument(
        "--kept",
        dest="cache_directory",
        type=Path,
        default=REPOSITORY_ROOT / "results/benchmarks/peers",
        help="the cache directory for Stable-Baselines3's results",
    )
    parser.add_argument(
        "--most-episodes",
        dest="max_episodes",
        type=int,
        default=400,
        help="turnlink's maximum budget; above the default it would use more CPU time than Stable-Baselines3",
    )
    parser.add_argument("--only-kept", dest="cached_only", action="store_true", help="skip the uncached seeds")
    parser.add_argument("--only-peers", action="store_true", help="run only Stable-Baselines3")
    options = parser.parse_args()
    options.cache_directory.mkdir(parents=True, exist_ok=True)
    print_table(("environment", "learner", "return", "by seed", "episodes", "CPU s"), generate_rows(options))


if __name__ == "__main__":
    main()
