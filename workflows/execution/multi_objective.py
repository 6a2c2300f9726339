"""The part of a training history that describes `constraints` and the Pareto front of a `tradeoff`."""

from typing import Any

import numpy as np

from ...learner.multi_objective.scalarization import MULTIPLIER_WIDTH_FRACTION
from ...learner.policies.serialization import serialize_policy
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.history import TrainingHistory
from ...learner.training.multipliers import LagrangeMultipliers
from ...learner.training.objective import Objective
from ..config.study import Study
from .squad_assignment import attach_training_metadata


def serialize_multi_objective_history(study: Study, history: TrainingHistory, runner: EpisodeRunner) -> dict[str, Any]:
    """Serialize the feasibility flag if `study` has `constraints`, and the Pareto front if it has a `tradeoff`."""
    record: dict[str, Any] = {"within_bounds": history.meets_constraints} if study.constraints else {}
    if study.tradeoff:
        record["front"] = [
            {
                "policy": serialize_policy(attach_training_metadata(policy, study, runner)),
                "means": means.tolist(),
                "spans": value_ranges.tolist(),
            }
            for policy, means, value_ranges, _ in history.pareto_front
        ]
    return record


def build_member_multipliers(front_member: dict[str, Any], objective: Objective) -> LagrangeMultipliers:
    """Return Lagrange multipliers centered on the objective means of `front_member`, a serialized Pareto point."""
    means, value_ranges = np.array(front_member["means"]), np.array(front_member["spans"])
    return LagrangeMultipliers(objective.tradeoff, 1 / value_ranges, means, MULTIPLIER_WIDTH_FRACTION * value_ranges)
