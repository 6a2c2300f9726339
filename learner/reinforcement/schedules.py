"""The sizes and schedules of an actor-critic run, derived from its budget and its data."""

import numpy as np

from .action_space import HybridActionSpace
from .exploration import EXPLORATION_CONFIG_DTYPE
from .replay_buffer import ReplayBuffer
from .returns import TERMINATED, TRUNCATED, RewardSequence

_WARMUP_FRACTION = 0.06
_WARMUP_EPISODE_BOUNDS = (4, 50)
_WARMUP_ROW_COUNT = 400  # enough to select the history
_REWARD_INFERENCE_EPISODE_COUNT = 16
_MAX_WARMUP_FRACTION = 0.3
_MAX_LAG_FRACTION = 0.25  # of the stored episodes
_EPISODIC_RETURN_STEP_COUNT = 3
_SCORE_RETURN_STEP_COUNT = 16  # without a reward, the only signal is at the end of an episode
_MAX_NARROW_DIMENSION_COUNT = 14  # of the critic's inputs
_WIDTHS = (64, 128)
_MAX_GROUP_SIZE = 16  # agents of a team in one sample, so that a minibatch still has several turns
_MIN_INDIVIDUAL_WEIGHT = 0.02  # fixes the level of each agent's value, which a team's mean leaves free

# Limits on the total number of updates in a run.
_MAX_UPDATES_PER_DECISION = 6.0
_UPDATES_PER_SQRT_DECISION = {64: 250, 128: 400}  # by width
_MAX_UPDATES = 130_000
_MAX_UPDATES_PER_SCORE = 10  # without a reward, each episode provides only one training signal

_DEFAULT_PESSIMISM = 0.25
_MAX_HORIZON = 100  # decisions
_MAX_INITIAL_HORIZON = 50  # if no episode ever terminates, so that no distant goal or failure is known
_HORIZON_GROWTH_FRACTION = 0.5  # of a run
_TRUNCATED_HORIZON_FRACTION = 1 / 3  # of a truncated episode's length

# Each pair holds the values at the start and at the end of a run.
_EPISODIC_EPSILONS = (0.1, 0.01)  # for choices, if a random one can end an episode
_CONTINUING_EPSILONS = (0.3, 0.05)  # for other choices; one-step returns are not biased by random actions
_CONTINUOUS_EPSILONS = (0.02, 0.0)
_NOISE_STDS = (0.6, 0.2)
_LEARNING_RATE_SCALES = (2.0, 0.2)  # limited to 1, so that the decay starts halfway
_GREEDY_EPISODE_COUNT = 10  # per run, because frequent random choices hide the states in which the actor deadlocks
_MIN_GREEDY_PERIOD = 3
_IMITATION_FRACTION = 0.12  # of a run, over which the guide's weight decays to 0

# These cycle over the episodes. Sustained random actions find delayed effects, but can also make an episode fail.
_SHORT_DURATIONS: tuple[int, ...] = (1, 30, 1, 4, 1, 1)
_CONTINUING_DURATIONS = (1, 4, 1, 8, 1, 30)
_INFERENCE_DURATIONS = (2, 16, 4, 8)  # spread the scores from which a reward is inferred
_SEARCH_DURATIONS = (32, 1, 16, 4, 64, 8, 24)  # a sparse reward may need any time scale
_MAX_SPARSE_FRACTION = 0.1  # of the episodes; until more exceed the lowest score, half are a random search
_GUIDE_EXPLORATION_SCALES = (0, 1, 0.5)
_GUIDE_EPSILON = 0.1


def _compute_min_warmup_count(budget: int) -> int:
    return min(int(np.clip(_WARMUP_FRACTION * budget, *_WARMUP_EPISODE_BOUNDS)), budget)


def compute_max_lag(episode_count: int, budget: int) -> int:
    """Return how many episodes may be in flight by default, once `episode_count` have been stored.

    Early policies are poor and change quickly. Many of their episodes would distort the scaling of inputs and values.
    """
    return max(int(_MAX_LAG_FRACTION * episode_count), _compute_min_warmup_count(budget))


def count_missing_warmup_episodes(buffer: ReplayBuffer, budget: int, has_declared_reward: bool) -> int:
    """Return how many more episodes must be added to `buffer` before the history is selected and updates begin."""
    episode_count = len(buffer.scores)
    min_count = _compute_min_warmup_count(budget)
    preferred_count = 0 if has_declared_reward else _REWARD_INFERENCE_EPISODE_COUNT
    if buffer.row_count:
        preferred_count = max(preferred_count, _WARMUP_ROW_COUNT * episode_count // buffer.row_count)
    return max(max(min_count, min(preferred_count, int(_MAX_WARMUP_FRACTION * budget))) - episode_count, 0)


def compute_return_step_count(buffer: ReplayBuffer, has_reward: bool) -> int:
    """Return the n of the n-step returns.

    More steps add noise and off-policy bias, which pays only if a distant goal, failure or score must be propagated.
    """
    if not has_reward:
        return _SCORE_RETURN_STEP_COUNT
    return _EPISODIC_RETURN_STEP_COUNT if _can_terminate_early(buffer) else 1


def compute_width(action_space: HybridActionSpace) -> int:
    """Return the number of units in each hidden layer."""
    dimension_count = len(action_space.signature.inputs) + 2 * action_space.layout.continuous_count
    return _WIDTHS[dimension_count > _MAX_NARROW_DIMENSION_COUNT]


def compute_update_ratio(buffer: ReplayBuffer, budget: int, width: int, has_reward: bool) -> float:
    """Return the number of updates per new transition, given the number of transitions that `budget` will yield."""
    episode_count = len(buffer.scores)
    recent_rows_per_episode = buffer.decision_counts[-max(episode_count // 10, 10) :].mean()
    retained_fraction = buffer.row_count / buffer.decision_counts.sum()
    row_count = buffer.row_count + max(budget - episode_count, 0) * recent_rows_per_episode * retained_fraction
    update_count = min(
        _MAX_UPDATES_PER_DECISION * row_count,
        _UPDATES_PER_SQRT_DECISION[width] * row_count**0.5,
        _MAX_UPDATES if has_reward else min(_MAX_UPDATES, _MAX_UPDATES_PER_SCORE * budget),
    )
    return float(update_count / row_count)


def compute_horizon(
    buffer: ReplayBuffer, rewards: RewardSequence, has_reward: bool, decide_every: int, progress: float
) -> float:
    """Return the effective horizon in decisions, `1 / (1 - discount)`.

    If no episode terminates, it grows with `progress`. A short horizon learns faster, but is biased: it favors any
    action that brings a reward forward, such as filling a store whose contents have a value. One beyond the episode
    length extrapolates to states that never occur, and can diverge.
    """
    max_length = float(buffer.episode_lengths.max()) / decide_every
    horizon = 2 * max_length  # rewards are barely discounted
    if (rewards.step_types == TRUNCATED).any():
        horizon = _TRUNCATED_HORIZON_FRACTION * max_length
        if not (rewards.step_types == TERMINATED).any():
            horizon = min(horizon, _MAX_INITIAL_HORIZON)
            horizon *= (min(max_length, _MAX_HORIZON) / horizon) ** min(progress / _HORIZON_GROWTH_FRACTION, 1)
    return max(min(horizon, _MAX_HORIZON) if has_reward else horizon, 1)


def measure_team(buffer: ReplayBuffer, rewards: RewardSequence) -> tuple[int, float]:
    """Return the typical number of agents that decide together, and the `individual_weight` that their rewards need.

    The weight grows with the fraction of the rewards' variance that is between the agents of one turn.
    """
    _, turn_indices, team_sizes = np.unique(buffer.transitions.turn_ids, return_inverse=True, return_counts=True)
    values = np.nan_to_num(rewards.reward_values)
    deviations = values - (np.bincount(turn_indices, values) / team_sizes)[turn_indices]
    individual_weight = min(_MIN_INDIVIDUAL_WEIGHT + 2 * deviations.var() / (values.var() or 1), 1)
    return min(int(np.median(team_sizes)), _MAX_GROUP_SIZE), float(individual_weight)


def compute_pessimism(buffer: ReplayBuffer, action_space: HybridActionSpace) -> float:
    """Return the weight of the critics' minimum.

    An actor exploits the critics' errors in continuous actions, which is most costly if it can end an episode early.
    """
    return 1 if action_space.layout.continuous_count and _can_terminate_early(buffer) else _DEFAULT_PESSIMISM


def _can_terminate_early(buffer: ReplayBuffer) -> bool:
    """Return whether an episode has terminated before the longest, or a goal may yet be found that ends one."""
    is_short = buffer.episode_lengths < buffer.episode_lengths.max(initial=0)
    return bool((is_short & (buffer.outcomes.get("truncated") != 1)).any()) or _is_stalled(buffer)


def _is_stalled(buffer: ReplayBuffer) -> bool:
    """Return whether most episodes have the lowest score, as they do until a sparse reward is found."""
    return bool(len(buffer.scores) and np.median(buffer.scores) == buffer.scores.min())


def compute_learning_rate_scale(progress: float) -> float:
    return min(float(np.interp(progress, (0, 1), _LEARNING_RATE_SCALES)), 1)


def compute_noise_std(progress: float) -> float:
    return float(np.exp(np.interp(progress**1.5, (0, 1), np.log(_NOISE_STDS))))


def compute_imitation_weight(progress: float) -> float:
    return max(1 - progress / _IMITATION_FRACTION, 0) ** 2


def build_exploration_configs(
    buffer: ReplayBuffer, action_space: HybridActionSpace, episode_count: int, budget: int, pending_count: int = 0
) -> np.ndarray:
    """Return the exploration settings around the actor for `episode_count` episodes after `pending_count` others."""
    episode_indices = len(buffer.scores) + pending_count + np.arange(episode_count)
    configs = np.ones(episode_count, EXPLORATION_CONFIG_DTYPE)
    if not action_space.layout.choice_counts:
        epsilons, durations = _CONTINUOUS_EPSILONS, _SHORT_DURATIONS
    elif _can_terminate_early(buffer):
        epsilons, durations = _EPISODIC_EPSILONS, _SHORT_DURATIONS
    else:
        epsilons, durations = _CONTINUING_EPSILONS, _CONTINUING_DURATIONS
        configs["epsilon"] = (episode_indices + 1) % max(budget // _GREEDY_EPISODE_COUNT, _MIN_GREEDY_PERIOD) > 0
    progress = min(len(buffer.scores) / budget, 1)
    configs["epsilon"] *= np.interp((1 - progress) ** 4, (0, 1), epsilons[::-1])
    configs["max_duration"] = np.take(durations, episode_indices, mode="wrap")
    if _is_stalled(buffer):  # exploration cannot lower the typical score
        configs["max_duration"] = max(durations)
        improved_fraction = np.mean(buffer.scores > buffer.scores.min())
        if improved_fraction < _MAX_SPARSE_FRACTION:
            is_search = (episode_indices % 2 == 0) | (improved_fraction == 0)
            configs["epsilon"][is_search] = 1
            search_durations = np.take(_SEARCH_DURATIONS, episode_indices[is_search], mode="wrap")
            configs["min_duration"][is_search] = configs["max_duration"][is_search] = search_durations
    return configs


def build_warmup_configs(
    buffer: ReplayBuffer,
    action_space: HybridActionSpace,
    episode_count: int,
    budget: int,
    has_guide: bool,
    has_reward: bool,
    pending_count: int = 0,
) -> np.ndarray:
    """Return the exploration settings around the guide, or those of random play if there is none."""
    configs = build_exploration_configs(buffer, action_space, episode_count, budget, pending_count)
    cycle_indices = np.arange(episode_count) + (len(buffer.scores) + pending_count if pending_count else 0)
    configs["noise_scale"] = np.take(_GUIDE_EXPLORATION_SCALES, cycle_indices, mode="wrap")
    configs["epsilon"] = _GUIDE_EPSILON * configs["noise_scale"] if has_guide else 1
    if not has_guide and not has_reward:
        configs["min_duration"] = configs["max_duration"] = np.take(_INFERENCE_DURATIONS, cycle_indices, mode="wrap")
    return configs
