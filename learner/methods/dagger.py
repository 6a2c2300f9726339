"""The base class of the imitation learning methods."""

from abc import abstractmethod

from ..imitation.dataset import ImitationDataset, SignatureAdapter
from ..optimization.selection import best_of
from ..policies import Policy, Signature
from ..training.arena import Arena
from .base import Method
from .evolution_strategy import EvolutionStrategyMethod

_ITERATION_COUNT = 5


class DaggerMethod(Method):
    """DAgger: alternates between fitting a student policy and labeling the states that the student visits.

    The labels come from `arena.teacher`. Without a teacher, an evolution strategy trains one, and its best episodes
    form the initial dataset. The best student on validation cases is returned.
    """

    accepts_teacher = True

    def build_signature(self, arena: Arena) -> Signature:
        """Return the signature of the student policy."""
        return arena.signature

    def prepare_dataset(self, dataset: ImitationDataset) -> None:
        """Configure `dataset`. Called once, before the first call to `fit_student`."""

    @abstractmethod
    def fit_student(self, dataset: ImitationDataset) -> Policy:
        """Return a student policy fitted to `dataset`."""

    def train(self, arena: Arena) -> Policy:
        teacher = arena.teacher or EvolutionStrategyMethod().train(arena.limit_budget(arena.remaining * 4 // 5))
        dataset = ImitationDataset(
            teacher, arena, self.build_signature(arena), use_elite_episodes_only=arena.teacher is None
        )
        if arena.start:
            dataset.collect_turns(SignatureAdapter(arena.start, dataset.signature))
        self.prepare_dataset(dataset)
        student_policies = [self.fit_student(dataset)]
        for _ in range(_ITERATION_COUNT - 1):
            dataset.collect_turns(student_policies[-1])
            student_policies.append(self.fit_student(dataset))
        return best_of(arena, [*student_policies[::-1], *arena.kept], min(arena.remaining, 2000 * _ITERATION_COUNT))
