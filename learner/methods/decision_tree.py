"""`tree`: a decision tree trained by imitation (section 5.3 of Abbass and Barlow's report)."""

from dataclasses import dataclass

from ..imitation.dataset import ImitationDataset
from ..imitation.decision_tree import build_identity_features, convert_tree_to_rules, fit_tree
from ..policies import Policy, RuleList
from ..training.arena import Arena
from .dagger import DaggerMethod
from .option_types import PositiveCount


@dataclass
class DecisionTreeMethod(DaggerMethod):
    """Fits a decision tree by DAgger, and converts it to a rule list.

    Attributes:
        leaves: The maximum number of leaf nodes.
    """

    leaves: PositiveCount = 32

    def train(self, arena: Arena) -> Policy:
        policy = super().train(arena)
        if policy is not arena.start and isinstance(policy, RuleList):
            return self._dataset.finalize_rules(policy)
        return policy

    def prepare_dataset(self, dataset: ImitationDataset) -> None:
        self._dataset = dataset
        dataset.select_target_signature()

    def fit_student(self, dataset: ImitationDataset) -> RuleList:
        signature = dataset.signature
        tree = fit_tree(dataset.target_signature, dataset.turns.inputs.T, dataset.targets, self.leaves)
        rules = convert_tree_to_rules(tree, build_identity_features(signature), dataset.integer_input_mask)
        return RuleList(signature, [rules])
