"""Rule extraction under a study's constraints, with any extractor."""

from collections.abc import Callable

from ..learner.imitation.dataset import ImitationDataset
from ..learner.multi_objective.candidate_pool import CandidatePool
from ..learner.multi_objective.constrained import optimize_constrained
from ..learner.optimization.trainer import Trainer
from ..learner.policies import Policy, RuleList
from ..learner.training.arena import Arena
from .base import ExtractorOutput
from .induction.conversion import RuleConverter
from .induction.tuning import tune_rules


def extract_constrained_rules(
    extract_rules: Callable[[ImitationDataset], ExtractorOutput], dataset: ImitationDataset
) -> ExtractorOutput:
    """Call `extract_rules`, and tune the thresholds and values unless the rules satisfy the constraints."""
    arena = dataset.arena
    extractor_outputs = list[ExtractorOutput]()
    if not arena.objective.constraints:
        return ExtractorOutput(*extract_rules(dataset))

    def extract_initial_rules(sub_arena: Arena) -> Policy:
        dataset.arena = sub_arena
        extractor_outputs.append(ExtractorOutput(*extract_rules(dataset)))
        return extractor_outputs[0].rules

    def tune_initial_rules(sub_arena: Arena) -> Policy:
        assert isinstance(sub_arena.start, RuleList)
        if sub_arena.start is dataset.teacher:  # a policy's own rules are reported unchanged
            return sub_arena.start
        tuned_rules = tune_rules(sub_arena.start.rules, dataset, sub_arena)
        return RuleList(dataset.signature, [RuleConverter(dataset).round_rules(tuned_rules)])

    candidate_pool = CandidatePool(arena.limit_budget(arena.remaining, objective=arena.objective._replace(tradeoff=())))
    trainer = Trainer(extract_initial_rules, tune_initial_rules)
    best_index = optimize_constrained(trainer, candidate_pool, stop_when_feasible=True)
    rules = candidate_pool.policies[best_index]
    constraint_text = " and ".join(constraint.text for constraint in arena.objective.constraints)
    assert isinstance(rules, RuleList)
    if best_index == 0:
        notes = extractor_outputs[0].notes
    else:
        notes = (f"The extractor's numbers were then tuned, towards {constraint_text}.",)
    alternatives = extractor_outputs[0].alternatives
    if candidate_pool.compute_violations()[best_index]:
        notes = (f"Validation cases did not show these rules to meet {constraint_text} beyond chance.", *notes)
    return ExtractorOutput(rules, notes, alternatives)
