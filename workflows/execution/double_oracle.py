"""The double oracle algorithm for a study with an `opponent`, and best responses for exploitability tests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...bridge.errors import prefix_errors
from ...bridge.protocol.step_data import Float64Array
from ...learner.multi_agent.double_oracle import OracleIteration, refine_equilibrium, run_double_oracle
from ...learner.multi_agent.payoff_matrix import LEARNER_SIDE, OPPONENT_SIDE, PayoffMatrix
from ...learner.policies import Policy
from ...learner.policies.mixture import build_mixture
from ...learner.rollout.episode_runner import EpisodeRunner
from ...learner.training.progress import TrainingProgress
from ...learner.trajectories.schedule import Schedule, sample_seeds
from ..config.cases import create_rng
from ..config.factories import build_objective
from ..config.sides import OPPONENT_LEARNER_NAME, build_sides
from ..config.study import Study
from .training import StageCases, TrainingResult, concatenate_histories, run_training, serialize_earlier_policies
from .training_plan import DoubleOraclePhase, list_double_oracle_phases


class DoubleOracleResult(NamedTuple):
    """The result of `train_by_double_oracle`.

    Attributes:
        training_result: The learner's equilibrium mixture. Its history stores the iterations in the key `arms_race`.
        opponent_policy: The opponent's equilibrium mixture.
        populations: The learner's and the opponent's lists of policies.
    """

    training_result: TrainingResult
    opponent_policy: Policy
    populations: tuple[list[Policy], list[Policy]]


class DoubleOracle:
    """Trains best responses and plays matchups between a learner and its opponent, for one repeat of a study.

    Args:
        study: A study with an `opponent`.
        repeat_number: The 1-based number of the repeat, which selects the random streams.
        runner: An episode runner that is connected to the simulator of `build_two_sided_study(study)`.
        stage_cases: The training and validation cases of each stage.
        progress: Tracks the best responses of the learning side.
    """

    def __init__(
        self,
        study: Study,
        repeat_number: int,
        runner: EpisodeRunner,
        stage_cases: StageCases,
        progress: TrainingProgress | None = None,
    ) -> None:
        self._progress = progress
        self._study = study = study.copy_with_budget(study.budget)
        self._repeat_number = repeat_number
        self._runner = runner
        self._stage_cases = stage_cases
        description = runner.coupling.description
        self.sides = build_sides(study, description)
        self.objectives = [build_objective(side.study, description) for side in self.sides]

    def create_runner(self, side_index: int, opposing_policy: Policy) -> EpisodeRunner:
        """Return a runner for the side at `side_index`, in which the other side uses `opposing_policy`."""
        runner = self._runner.copy_with_assignment(self.sides[side_index].build_assignment(opposing_policy))
        runner.reward = self.sides[side_index].study.reward
        return runner

    def train_best_response(
        self,
        side_index: int,
        learner_name: str,
        opposing_policy: Policy,
        stream_label: str,
        episode_budget: int | None = None,
        initial_policy: Policy | None = None,
        teacher: Policy | None = None,
        use_refinement: bool = False,
    ) -> TrainingResult:
        """Train a best response to `opposing_policy`.

        Args:
            side_index: The index of the side to train: the learning side or the opponent.
            learner_name: The name of the learning side's learner or policy. It also selects the random stream.
            opposing_policy: The policy of the other side.
            stream_label: Distinguishes the random stream from those of other best responses.
            episode_budget: The number of episodes, all in the last stage. The default is the study's budget.
            initial_policy: The policy from which training starts.
            teacher: The policy that the learning side imitates.
            use_refinement: Whether the learning side runs a local search from `initial_policy`, if its method has one.
        """
        study = self.sides[side_index].study
        stage_cases = self._stage_cases
        if episode_budget or side_index == OPPONENT_SIDE:
            study = study.copy_with_budget(episode_budget or study.budget, stages=[])
            stage_cases = stage_cases[-1:]
        rng = create_rng(study, self._repeat_number, "reply", learner_name, stream_label)
        runner = self.create_runner(side_index, opposing_policy)
        if side_index == LEARNER_SIDE:
            return run_training(
                study,
                learner_name,
                self._repeat_number,
                runner,
                stage_cases,
                [teacher] if teacher else [],
                initial_policy,
                rng,
                use_refinement,
                progress=self._progress,
            )
        with prefix_errors("opponent"):
            return run_training(
                study, OPPONENT_LEARNER_NAME, self._repeat_number, runner, stage_cases, (), initial_policy, rng
            )

    def train_constant_response(self, learner_name: str, opposing_policy: Policy) -> Policy:
        """Search for the opponent's best constant policy against `opposing_policy`, and return it."""
        study = self.sides[OPPONENT_SIDE].study
        study = study.copy_with_budget(study.constant_response_budget)
        rng = create_rng(study, self._repeat_number, "reply", learner_name, "constant")
        runner = self.create_runner(OPPONENT_SIDE, opposing_policy)
        with prefix_errors("opponent"):
            return run_training(study, "fixed", self._repeat_number, runner, self._stage_cases[-1:], rng=rng).policy

    def sample_validation_schedule(self, episode_count: int, *stream_labels: str) -> Schedule:
        """Return a schedule that cycles through the validation cases in random order, with new seeds."""
        rng = create_rng(self._study, self._repeat_number, "pairings", *stream_labels)
        cases = self._stage_cases[-1][1]
        case_indices = np.resize(rng.permutation(cases.size), episode_count).astype(np.int32)
        return Schedule(sample_seeds(rng, episode_count, "validation"), cases.select_rows(case_indices).factors)

    def compute_payoffs(self, learner_policy: Policy, opponent_policy: Policy, schedule: Schedule) -> Float64Array:
        """Return the payoffs with shape (side, episode): each side's measure, signed so that higher is better."""
        outcomes = self.create_runner(LEARNER_SIDE, opponent_policy).run_episodes(learner_policy, schedule).outcomes
        payoffs = [outcomes[objective.measure] * (1 if objective.is_maximized else -1) for objective in self.objectives]
        is_general_sum = self._study.opponent and self._study.opponent.objective
        return np.array(payoffs if is_general_sum else [payoffs[LEARNER_SIDE], -payoffs[LEARNER_SIDE]])


class _DoubleOracleRun:
    """The state of a double oracle run, which each phase extends.

    Args:
        study: The study, with the budgets of all phases.
        learner_name: The name of the learning side's learner.
        teachers: The policy that the learning side imitates in each phase. May be empty.
        matchup_budget: The number of episodes of a new matchup.
    """

    def __init__(self, study: Study, learner_name: str, teachers: Sequence[Policy], matchup_budget: int) -> None:
        self._study = study
        self._learner_name = learner_name
        self._teachers = teachers
        self._payoff_matrix = PayoffMatrix(self._evaluate_matchup, matchup_budget)
        self._results_by_side = (list[TrainingResult](), list[TrainingResult]())
        self._schedules: list[Schedule] = []
        self._iterations: list[OracleIteration] = []
        self._phase_policies: list[Policy] = []

    def run_phase(self, phase: DoubleOraclePhase, oracle: DoubleOracle) -> None:
        """Add the rounds of `phase`, which `oracle` trains and plays, and refine the equilibrium."""
        self._phase = phase
        self._oracle = oracle
        self._unused_episode_count = 0
        max_refinement_count = 2 * phase.added_budget
        stream_labels = [self._learner_name, *["extension"] * len(self._schedules)]
        self._schedules.append(
            oracle.sample_validation_schedule(phase.study.matchup_budget + max_refinement_count, *stream_labels)
        )
        self._schedule = Schedule.concatenate_rows(self._schedules)
        completed_round_count = self._iterations[-1].round_number if self._iterations else 0
        self._iterations += run_double_oracle(
            self._train_response, self._payoff_matrix, phase.round_count, completed_round_count
        )
        refinement_count = min(phase.equilibrium_budget + self._unused_episode_count, max_refinement_count)
        refine_equilibrium(self._payoff_matrix, refinement_count)
        self._equilibrium = self._payoff_matrix.solve_equilibrium()
        self._phase_policies.append(self._build_equilibrium_policy(LEARNER_SIDE))

    def build_result(self) -> DoubleOracleResult:
        """Return the final pair and the history, as of the last call of `run_phase`."""
        learner_results = self._results_by_side[LEARNER_SIDE]
        history = concatenate_histories([result.history for result in learner_results])
        history = history | {"arms_race": self._serialize_rounds()} | serialize_earlier_policies(self._phase_policies)
        training_result = TrainingResult(self._phase_policies[-1], history, learner_results[-1].turns)
        opponent_policy = self._build_equilibrium_policy(OPPONENT_SIDE)
        return DoubleOracleResult(training_result, opponent_policy, self._payoff_matrix.populations)

    def _train_response(
        self, side_index: int, opposing_policy: Policy, initial_policy: Policy | None, use_refinement: bool
    ) -> Policy:
        budget = self._phase.study.best_response_budgets[side_index]
        runs_stages = self._study.stages and not self._results_by_side[LEARNER_SIDE]
        result = self._oracle.train_best_response(
            side_index,
            self._learner_name,
            opposing_policy,
            f"{side_index} {len(self._results_by_side[side_index])}",
            None if runs_stages else budget,
            initial_policy,
            self._teachers[len(self._phase_policies)] if self._teachers else None,
            use_refinement,
        )
        self._results_by_side[side_index].append(result)
        self._unused_episode_count += max(budget - result.history["episodes"], 0)
        return result.policy

    def _evaluate_matchup(self, learner_policy: Policy, opponent_policy: Policy, episode_slice: slice) -> Float64Array:
        return self._oracle.compute_payoffs(learner_policy, opponent_policy, self._schedule.select_rows(episode_slice))

    def _build_equilibrium_policy(self, side_index: int) -> Policy:
        """Return the equilibrium mixture of a side, with the training metadata of its latest best response."""
        mixture = build_mixture(self._payoff_matrix.populations[side_index], self._equilibrium[side_index])
        signature = self._results_by_side[side_index][-1].policy.signature
        return mixture.copy_with_training_metadata(signature.decide_every, signature.squads, signature.team)

    def _serialize_rounds(self) -> dict[str, Any]:
        """Return the iterations and the payoff matrix, with payoffs converted to values of the measure."""
        sign = 1 if self._oracle.objectives[LEARNER_SIDE].is_maximized else -1
        return {
            "steps": [
                {
                    "round": iteration.round_number,
                    "side": iteration.side_index,
                    "reply": sign * iteration.response_payoff,
                    "value": sign * iteration.game_value,
                }
                for iteration in self._iterations
            ],
            "means": (sign * self._payoff_matrix.mean_payoffs[LEARNER_SIDE]).tolist(),
            "counts": self._payoff_matrix.episode_counts.tolist(),
            "chances": [probabilities.tolist() for probabilities in self._equilibrium],
        }


def train_by_double_oracle(
    study: Study,
    learner_name: str,
    repeat_number: int,
    runner: EpisodeRunner,
    stage_cases: StageCases,
    teachers: Sequence[Policy] = (),
    progress: TrainingProgress | None = None,
) -> DoubleOracleResult:
    """Run the double oracle algorithm between the learner `learner_name` and the opponent.

    Each later phase of `study.budgets` adds rounds. `teachers` is as in `run_training`. The other arguments
    are those of `DoubleOracle`.
    """
    phases = list_double_oracle_phases(study)
    run = _DoubleOracleRun(study, learner_name, teachers, phases[0].study.matchup_budget)
    for phase in phases:
        run.run_phase(phase, DoubleOracle(phase.study, repeat_number, runner, stage_cases, progress))
    return run.build_result()
