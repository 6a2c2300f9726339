"""The extraction pipeline: run an extractor, then select among its rule lists and prune on validation episodes."""

from ..common import plugins
from ..learner.imitation.dataset import ImitationDataset
from ..learner.multi_objective.selection import select_best_feasible_index
from ..learner.optimization.selection import select_by_successive_elimination
from ..learner.policies import Policy, RuleList
from ..learner.training.arena import Arena
from ..learner.trajectories.schedule import Schedule
from ..learner.trajectories.turns import Turns
from .base import Extractor, ExtractorOutput, UnsupportedPolicyError
from .constrained_extraction import extract_constrained_rules
from .editing.search import RuleEditor
from .measurement import ExtractionResult, measure_rules
from .pruning import prune_rules

_DEFAULT_VALIDATION_FRACTION = 1 / 15  # as in a study with a large budget
_SELECTION_BUDGET_DIVISOR = 4  # the inverse of the fraction of the validation budget that selects among lists
_SHORTEST_LIST_MARGIN = 1.5  # the number of standard errors by which a longer list must outscore the shortest
_HELD_OUT_EPISODES = 200


def fit_rules(
    policy: Policy,
    arena: Arena,
    method: str = "distil",
    turns: Turns | None = None,
    validation_fraction: float = _DEFAULT_VALIDATION_FRACTION,
) -> ExtractorOutput:
    """Return a rule list that approximates `policy`, and the extractor's notes.

    Args:
        policy: The teacher.
        arena: The arena that runs the training and validation episodes within its remaining budget. The extractor
            `edit` starts from its `start`.
        method: The name of an extractor plugin.
        turns: Previously recorded turns over the inputs of `policy`. Any policy may have produced them.
        validation_fraction: The fraction of the budget that is reserved for selecting and pruning the list.

    Raises:
        UnsupportedPolicyError: If `policy` has no inputs or no outputs, or the extractor does not support it.
    """
    if not policy.signature.inputs or not policy.signature.outputs:
        raise UnsupportedPolicyError("the policy reads no inputs, so it has no conditions to find")
    extractor: Extractor | RuleEditor = plugins.load_plugin("extractor", method)()
    if isinstance(extractor, RuleEditor):  # the user's rules must be neither rounded nor pruned
        return ExtractorOutput(extractor.edit_rules(policy, arena).rules)
    extraction_arena = arena.limit_budget(round((1 - validation_fraction) * arena.remaining))
    dataset = ImitationDataset(policy, extraction_arena, training_turns=turns)
    rules, notes, alternatives = extract_constrained_rules(extractor.extract, dataset)
    dataset.latest_turns = Turns.create_empty(dataset.signature)  # frees memory before recording
    if rules is not policy:  # rounding would change the teacher's own rules
        candidates = [dataset.finalize_rules(candidate) for candidate in (rules, *alternatives)]
        rules = _select_rule_list(candidates, arena)
        notes = notes if rules is candidates[0] else ()
    return ExtractorOutput(prune_rules(rules, arena), notes)


def extract_rules(policy: Policy, arena: Arena, method: str = "distil", turns: Turns | None = None) -> ExtractionResult:
    """Call `fit_rules`, and measure its result on 200 new validation episodes, which are outside the budget."""
    rules, notes, _ = fit_rules(policy, arena, method, turns)
    episodes = arena.draw(_HELD_OUT_EPISODES, validation=True)
    schedule = Schedule(episodes.seed, arena.validation.select_rows(episodes.case).factors)
    return measure_rules(rules, notes, policy, arena.runner, schedule)


def _select_rule_list(candidates: list[RuleList], arena: Arena) -> RuleList:
    """Return the shortest of `candidates`, unless another is better on validation episodes."""
    candidates = sorted(candidates, key=_compute_description_length)
    episode_budget = arena.remaining // _SELECTION_BUDGET_DIVISOR
    if arena.objective.constraints:
        return candidates[select_best_feasible_index(arena, candidates, episode_budget)]
    return candidates[select_by_successive_elimination(arena, candidates, episode_budget, _SHORTEST_LIST_MARGIN)]


def _compute_description_length(rules: RuleList) -> int:
    """Count the values of `rules`, and the occurrences of inputs in their conditions and values."""
    return sum(len(rule.values) + len(list(rule.iter_input_names())) for rule in rules.rules)
