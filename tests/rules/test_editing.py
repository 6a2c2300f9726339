"""The extractor `edit`: changes to the text of typed rules, and the search for them."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.scripted_simulator import ScriptedSimulator, make_simulator_arena
from turnlink.bridge import Parameter
from turnlink.learner import Signature
from turnlink.learner.loading.rule_text import RuleTextParser
from turnlink.learner.training.criterion import Criterion
from turnlink.learner.training.objective import Constraint, Objective
from turnlink.rules import UnsupportedPolicyError
from turnlink.rules.editing.edits import PLACEHOLDER, EditableRules, append_edit
from turnlink.rules.editing.number_steps import list_alternative_numbers
from turnlink.rules.editing.search import RuleEditor

SIGNATURE = Signature(
    {"flow": Parameter(0, 0, 10), "gate": Parameter(0, 0, 1, choices=(0, 1))}, "features", ("a", "b", "obs[0]")
)
TEXT = (
    "# Header 1\r\n"
    "\r\n"
    "  1. IF a > 1   # first\r\n"
    "     AND b < -2  # second\r\n"
    "     THEN flow = tune( 1.50 , 0, 10)\r\n"
    "  # About rule 2\r\n"
    "  2. IF a < 0 OR obs[0] > 3 THEN flow = b ** 2 - 4, gate = true   (9% of turns)\r\n"
    "OTHERWISE the defaults\r\n"
    "\r\n"
    "Checked 3 times."
)


def format_edited_text(text, *edits):
    return EditableRules(text, SIGNATURE).build_policy(edits).source_text


class TestText:
    rules = EditableRules(TEXT, SIGNATURE)

    def test_numbers_exclude_names_exponents_bounds_and_comments(self):
        assert [edit.content for edit in self.rules.list_number_edits()] == ["1", "-2", "1.50", "0", "3", "4", "true"]

    @pytest.mark.parametrize(
        ("edit", "old_text", "new_text", "description"),
        [
            (rules.list_number_edits()[1]._replace(content="7"), "-2", "7", 'line 4: change "b < -2" to "b < 7"'),
            (
                rules.list_number_edits()[2]._replace(content="2"),
                "1.50",
                "2",
                'line 5: change "flow = 1.50" to "flow = 2"',
            ),
            (
                next(rules.iter_drop_condition_edits(0)),
                "1. IF a > 1   # first\r\n     AND b",
                "   # first\r\n     1. IF b",
                'line 3: drop the condition "a > 1"',
            ),
            (list(rules.iter_drop_condition_edits(0))[1], "AND b < -2", "", 'line 4: drop the condition "b < -2"'),
            (rules.create_add_condition_edit(0, "a < 9"), "-2", "-2 AND a < 9", 'line 3: add the condition "a < 9"'),
            (
                rules.create_add_condition_edit(1, "b > 0"),
                "a < 0 OR obs[0] > 3",
                "(a < 0 OR obs[0] > 3) AND b > 0",
                'line 7: add the condition "b > 0"',
            ),
            (
                rules.create_add_rule_edit(1, ["b > 5"], ["flow = 3"]),
                "  # About",
                "  IF b > 5 THEN flow = 3\r\n  # About",
                'before line 7: add the rule "IF b > 5 THEN flow = 3"',
            ),
            (
                rules.create_set_value_edit(1, "flow", "2 * a"),
                "b ** 2 - 4",
                "2 * a",
                'line 7: change "flow = b ** 2 - 4" to "flow = 2 * a"',
            ),
            (rules.create_set_value_edit(0, "gate", "1"), "10)", "10), gate = 1", 'line 5: also set "gate = 1"'),
            (rules.create_set_value_edit(2, "gate", "1"), "the defaults", "gate = 1", 'line 8: also set "gate = 1"'),
        ],
    )
    def test_edit_changes_only_its_own_text(self, edit, old_text, new_text, description):
        assert format_edited_text(TEXT, edit) == TEXT.replace(old_text, new_text)
        assert edit.description == description

    def test_dropped_rule_is_commented_out_and_supersedes_its_edits(self):
        edits = append_edit((self.rules.create_add_condition_edit(0, "a < 9"),), self.rules.create_drop_rule_edit(0))
        lines = TEXT.splitlines(keepends=True)
        lines[2:5] = [f"# dropped: {line}" for line in lines[2:5]]
        assert format_edited_text(TEXT, *edits) == "".join(lines)

    def test_rules_are_added_in_order_to_a_text_without_a_default_rule(self):
        text = "if a > 1 then flow = 2"
        rules = EditableRules(text, SIGNATURE)
        edits = (
            rules.create_add_rule_edit(1, ["b > 1"], ["flow = 3"]),
            rules.create_set_value_edit(1, "flow", "5"),
            rules.create_add_rule_edit(1, ["b > 2"], ["flow = 4"]),
        )
        expected_lines = [text, "if b > 2 then flow = 4", "if b > 1 then flow = 3", "otherwise flow = 5"]
        assert format_edited_text(text, *edits) == "\n".join(expected_lines)
        assert rules.locate_rules(edits) == ({0: 0, 1: 3}, {0: 0, 1: 1})

    def test_markers_with_one_name_change_together(self):
        text = "IF a > tune(1, 0, 5, name=x) THEN flow = 2 * tune(1, 0, 5, name=x)"
        shared_edit, _ = EditableRules(text, SIGNATURE).list_number_edits()
        assert format_edited_text(text, shared_edit._replace(content="3")) == text.replace("(1,", "(3,")


@pytest.mark.parametrize(
    ("number", "template", "domain", "expected_limits"),
    [
        ("5", "IF a > 1 THEN flow = {}, gate = 1", None, (0, 10)),
        ("5", "a > {}", Parameter(5, 4, 7), (4, 7)),
        ("1000", "a > {}", None, (998, 1002)),
        ("6", "flow = {} * a", None, (2, 18)),
    ],
)
def test_alternative_numbers_have_the_scale_of_their_clause(number, template, domain, expected_limits):
    inputs = np.array([[999.5, 1001.5], [0, 1e6], [0, 0]])
    lower, higher = list_alternative_numbers(number, template.format(PLACEHOLDER), domain, SIGNATURE, inputs)
    assert (float(lower[-1]), float(higher[-1])) == expected_limits


def make_arena(compute_score, start_text, budget=600, **objective):
    """Return an arena with `start_text` as its start. An episode has 8 agents, and unit noise in its score."""

    def run_episode(rng):
        a, b = rng.uniform(0, 10, (2, 8))
        decision = yield {"a": a, "b": b}
        flow = decision.get("flow", 0 * a)
        return (compute_score(a, b, flow, decision.get("gate", 0)).mean() + rng.normal(), flow.mean()), None

    parameters = {"flow": {"default": 0, "low": 0, "high": 10}, "gate": {"default": 0, "choices": [0, 1]}}
    simulator = ScriptedSimulator(run_episode, agents=["a", "b"], parameters=parameters, outcomes=["score", "use"])
    arena = make_simulator_arena(simulator, budget)
    start = EditableRules(start_text, arena.signature).build_policy(())
    return replace(arena, start=start, objective=Objective(success=None, **objective))


def edit_rules(arena, teacher_text):
    return RuleEditor().edit_rules(RuleTextParser(teacher_text).build_policy(arena.signature), arena)


def compute_step_score(a, b, flow, gate):
    return -np.abs(flow - 8 * (a > 6))


@pytest.mark.slow
class TestSearch:
    @pytest.mark.parametrize(
        ("compute_score", "start_text", "teacher_text", "expected_description"),
        [
            (compute_step_score, "IF a > 3 THEN flow = 8", "IF a > 6 THEN flow = 8", 'change "a > 3"'),
            (compute_step_score, "IF a > 6 THEN flow = 2", "IF a > 6 THEN flow = 8", 'change "flow = 2"'),
            (compute_step_score, "IF a > 6 AND b > 5 THEN flow = 8", "IF a > 6 THEN flow = 8", "drop the condition"),
            (
                compute_step_score,
                "IF b > 5 THEN flow = 3\nIF a > 6 THEN flow = 8",
                "IF a > 6 THEN flow = 8",
                "line 1: drop the rule",
            ),
            (
                lambda a, b, flow, gate: -np.abs(flow - 8 * (a > 6) * (b < 4)),
                "IF a > 6 THEN flow = 8",
                "IF a > 6 AND b < 4 THEN flow = 8",
                'add the condition "b <=',
            ),
            (
                lambda a, b, flow, gate: -np.abs(flow - 8 * (a > 6)) - 5 * (gate != (a <= 6) * (b > 7)),
                "IF a > 6 THEN flow = 8",
                "IF a > 6 THEN flow = 8\nIF b > 7 THEN gate = 1",
                'add the rule "IF b >',
            ),
            (
                lambda a, b, flow, gate: -np.abs(flow - 0.8 * a - 1),
                "ALWAYS flow = 5",
                "ALWAYS flow = 0.8 * a + 1",
                'to "flow = 0.8 * a + 1"',
            ),
        ],
    )
    def test_single_fault_is_fixed_by_one_edit(self, compute_score, start_text, teacher_text, expected_description):
        arena = make_arena(compute_score, start_text)
        result = edit_rules(arena, teacher_text)
        test_arena = replace(arena, budget=10_000)
        episodes = test_arena.draw(100)
        teacher = RuleTextParser(teacher_text).build_policy(arena.signature)
        start_score, score, best_score = (
            test_arena.play(policy, episodes).score.mean() for policy in (arena.start, result.rules, teacher)
        )
        assert len(result.descriptions) == 1
        assert expected_description in result.descriptions[0]
        assert score - start_score > 0.9 * (best_score - start_score)

    def test_worse_teacher_changes_nothing(self):
        arena = make_arena(compute_step_score, "IF a > 6 THEN flow = 8  # optimal")
        result = edit_rules(arena, "IF b > 2 THEN flow = 4")
        assert result.versions == [arena.start]

    @pytest.mark.parametrize("start_flow", [1, 9])
    def test_result_satisfies_a_constraint_that_the_teacher_violates(self, start_flow):
        constraint = Constraint(Criterion("use", is_maximized=False), 5)
        arena = make_arena(lambda a, b, flow, gate: flow, f"ALWAYS flow = {start_flow}", constraints=(constraint,))
        assert 4 <= edit_rules(arena, "ALWAYS flow = 10").rules.rules[0].values[0] <= 5

    def test_rule_for_a_missing_reading_is_added(self):
        def run_episode(rng):
            a = np.where(rng.random(8) < 0.3, np.nan, rng.uniform(0, 10, 8))
            decision = yield {"a": a}
            return -np.abs(decision["flow"] - np.where(np.isnan(a), 4, 8 * (a > 6))).mean(), None

        parameters = {"flow": {"default": 0, "low": 0, "high": 10}}
        arena = make_simulator_arena(ScriptedSimulator(run_episode, agents=["a"], parameters=parameters), 300)
        arena = replace(arena, start=EditableRules("IF a > 6 THEN flow = 8", arena.signature).build_policy(()))
        result = edit_rules(arena, "IF a.missing THEN flow = 4\nIF a > 6 THEN flow = 8")
        assert "IF a.missing == 1 THEN flow = 4" in result.rules.source_text.splitlines()

    def test_marked_number_stays_within_its_bounds(self):
        arena = make_arena(lambda a, b, flow, gate: flow, "ALWAYS flow = tune(1, 0, 4)")
        assert edit_rules(arena, "ALWAYS flow = 10").rules.source_text == "ALWAYS flow = tune(4, 0, 4)"


def test_missing_start_and_other_view_are_unsupported():
    arena = make_arena(compute_step_score, "ALWAYS flow = 1")
    with pytest.raises(UnsupportedPolicyError, match="no typed rules to start from"):
        edit_rules(replace(arena, start=None), "ALWAYS flow = a")
    with pytest.raises(UnsupportedPolicyError, match="the policy reads the team view"):
        edit_rules(arena, "ALWAYS flow = a\nWITH view: team")
