"""The `agent`, `team` and `features` views, compared with direct reference implementations."""

import math

import numpy as np
import pytest

from tests.support.policies import make_random_network
from tests.support.scenarios import (
    make_grid_scenario,
    make_scenario_arena,
    make_squad,
    make_stationary_squad,
    play_scenario,
)
from turnlink.bridge import Description, EpisodeStarts, ProtocolError, State, StepRequest, TurnlinkError
from turnlink.learner import Constant, Signature
from turnlink.learner.views import create_view


def get_initial_state(scenario):
    """Return the description of `scenario` and the first state of its episode with seed 0."""
    simulator = scenario.create_simulator(1)
    episodes = np.arange(1, dtype=np.int32)
    return simulator.description, simulator.step(StepRequest(start=EpisodeStarts(episodes, episodes, {}))).running


def compute_inputs(view_name, description, state):
    """Return the inputs of the view `view_name` by name, without padding."""
    view = create_view(view_name, description)
    observations = view.compute_observations(state)
    return dict(zip(view.inputs, observations.inputs[:, : observations.episode_offsets[-1]], strict=True))


def make_state(columns, dtype=np.float32, **description_fields):
    """Return the description and a one-episode state of a simulator whose `columns` are all per agent."""
    parameters = {"r": {"default": 0, "low": 0, "high": 1}}
    description = Description.from_dict(
        {"agents": list(columns), "parameters": parameters, "outcomes": ["score"]} | description_fields
    )
    agents = np.array(np.broadcast_arrays(*columns.values()), dtype)
    index_arrays = (np.array([value], np.int32) for value in (0, 1, agents.shape[1]))
    empty_table = np.empty((0, 1), dtype)
    return description, State(*index_arrays, empty_table, empty_table, agents)


def compute_reference_agent_inputs(agents, agent):
    """Return the `agent` view's inputs for `agent`, except the team means, by brute force over `agents`."""

    def compute_projection(vector, direction):
        return vector @ direction / np.hypot(*direction) if direction.any() else 0

    def get_offset(other):
        return np.array([other["x"] - agent["x"], other["y"] - agent["y"]])

    def filter_in_range(group, get_range):
        return [other for other in group if np.hypot(*get_offset(other)) <= get_range(other)]

    friends = [other for other in agents if other["team"] == agent["team"]]
    enemies = [other for other in agents if other["team"] != agent["team"]]
    visible_enemies = filter_in_range(enemies, lambda _: agent["sensor_range"])
    goal = get_offset({"x": agent["goal_x"], "y": agent["goal_y"]})
    team_offset = np.mean(list(map(get_offset, friends)), axis=0)
    enemy_offset = np.mean(list(map(get_offset, visible_enemies)), axis=0) if visible_enemies else np.zeros(2)
    return {
        "enemies_seen": len(visible_enemies),
        "in_contact": bool(visible_enemies),
        "friends_seen": len(filter_in_range(friends, lambda _: agent["sensor_range"])) - 1,
        "friends_near": len(filter_in_range(friends, lambda _: agent["fire_range"])) - 1,
        "nearest_enemy": min(
            (np.hypot(*get_offset(other)) for other in visible_enemies), default=agent["sensor_range"] + 1
        ),
        "enemy_distance": np.hypot(*enemy_offset) if visible_enemies else agent["sensor_range"] + 1,
        "targets": len(filter_in_range(visible_enemies, lambda _: agent["fire_range"])),
        "threats": len(filter_in_range(visible_enemies, lambda other: other["fire_range"])),
        "under_fire": bool(filter_in_range(visible_enemies, lambda other: other["fire_range"])),
        "enemies_ahead": sum(get_offset(other) @ goal > 0 for other in visible_enemies),
        "goal_distance": np.hypot(*goal),
        "enemy_toward_goal": compute_projection(goal, enemy_offset) / (np.hypot(*goal) or 1),
        "team_distance": np.hypot(*team_offset),
        "team_toward_enemy": compute_projection(team_offset, enemy_offset),
        "team_toward_goal": compute_projection(team_offset, goal),
        "friends_alive": len(friends),
        "enemies_alive": len(enemies),
        "range_advantage": agent["fire_range"] - np.mean([other["fire_range"] for other in enemies]),
        "kill_advantage": agent["kill_probability"] - np.mean([other["kill_probability"] for other in enemies]),
    }


@pytest.mark.parametrize(("agent_count", "map_size"), [(5, 20), (90, 70)])
def test_agent_inputs_match_the_reference_implementation(agent_count, map_size):
    center = map_size // 2
    scenario = make_grid_scenario(
        make_squad("blue", center, center, agent_count, map_size, fire_range=4, kill_probability=0.2),
        make_squad("red", center, center, 2 * agent_count, map_size, fire_range=5, kill_probability=0.1),
        make_squad("blue", center, center, agent_count + 6, map_size, sensor_range=9.5, fire_range=7, goal="start"),
        make_squad("red", center, center, 3, map_size, fire_range=2, controlled=True),
        map={"width": map_size, "height": map_size},
    )
    description, state = get_initial_state(scenario)
    columns = {name: state.get_column(description, name).astype(float) for name in description.columns}
    agents = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    expected_rows = [
        compute_reference_agent_inputs(agents, agent) | {"team": agent["team"]}
        for agent in agents
        if agent["controlled"]
    ]
    for row in expected_rows:
        team_rows = [other for other in expected_rows if other["team"] == row["team"]]
        row["team_spread"] = np.mean([other["team_distance"] for other in team_rows])
        row["team_in_contact"] = np.mean([other["in_contact"] for other in team_rows])
        row["lead"] = np.mean([other["nearest_enemy"] for other in team_rows]) - row["nearest_enemy"]
    actual = compute_inputs("agent", description, state)
    for name in expected_rows[0].keys() - {"team"}:
        assert actual[name] == pytest.approx([float(row[name]) for row in expected_rows], abs=1e-3), name


def test_agent_inputs_are_independent_of_unsensed_enemy_positions():
    def compute_inputs_with_distant_enemy(enemy_x):
        scenario = make_grid_scenario(
            make_stationary_squad("blue", 2, 2),
            make_stationary_squad("red", 4, 4),
            make_stationary_squad("red", enemy_x, 15),
        )
        return {name: values.tolist() for name, values in compute_inputs("agent", *get_initial_state(scenario)).items()}

    assert compute_inputs_with_distant_enemy(3) == compute_inputs_with_distant_enemy(18)


def test_agent_view_applies_the_seen_column_and_passes_extra_columns_through():
    columns = {
        "team": [0, 1, 1],
        "controlled": [1, 0, 0],
        "x": [0, 1, 3],
        "y": 0,
        "sensor_range": 5,
        "seen": [1, 0, 1],
        "fuel": [7, 8, 9],
    }
    inputs = compute_inputs("agent", *make_state(columns))
    assert inputs["enemies_seen"].tolist() == [1]
    assert inputs["nearest_enemy"].tolist() == [3]
    assert inputs["fuel"].tolist() == [7]
    assert "goal_distance" not in inputs
    assert "targets" not in inputs


def test_features_view_returns_the_columns_of_controlled_agents():
    inputs = compute_inputs("features", *make_state({"b": [1, 2, 3], "controlled": [0, 1, 1], "id": [4, 5, 6], "a": 9}))
    assert {name: values.tolist() for name, values in inputs.items()} == {"a": [9, 9], "b": [2, 3]}


def test_missing_columns_are_listed_in_the_error():
    with pytest.raises(TurnlinkError, match="agent view requires the columns y, team, sensor_range"):
        create_view("agent", make_state({"x": [1]})[0])


def compute_reference_center(cells, width, height):
    """Return the center of force by iterating the 3 by 3 box filter of Abbass and Barlow, in exact integers."""
    field = np.zeros((width, height), object)
    for cell in cells:
        field[cell] = 1
    for _ in range(min(width, height) // 2):
        padded_field = np.zeros((width + 2, height + 2), object)
        padded_field[1:-1, 1:-1] = field
        field = sum(padded_field[dx : dx + width, dy : dy + height] for dx in range(3) for dy in range(3))
    return np.unravel_index(field.argmax(), field.shape)


def compute_reference_team_inputs(columns):
    """Return the `team` view's inputs for team 0, directly from their definitions."""
    x, y, team = columns["x"], columns["y"], columns["team"]
    flag_x, flag_y = columns["flag_x"], columns["flag_y"]
    clockwise_quadrants = [(False, False), (False, True), (True, True), (True, False)]
    friend_cells = zip(x[team == 0], y[team == 0], strict=True)
    center_x, center_y = compute_reference_center(friend_cells, columns["width"], columns["height"])
    rotation = clockwise_quadrants.index((center_x >= flag_x, center_y >= flag_y))
    quadrants = np.array([clockwise_quadrants.index(key) for key in zip(x >= flag_x, y >= flag_y, strict=True)])
    quadrants = (quadrants - rotation) % 4
    offsets = np.column_stack([x - flag_x, y - flag_y])
    nearest_friend = min(offsets[team == 0], key=lambda offset: offset @ offset)
    expected = {"friends_alive": sum(team == 0), "enemies_alive": sum(team == 1)}
    for index, name in enumerate(("home", "left", "far", "right")):
        for side, plural, singular in ((0, "friends", "friend"), (1, "enemies", "enemy")):
            mask = (quadrants == index) & (team == side)
            expected[f"{name}_{plural}"] = mask.sum()
            expected[f"{name}_{singular}_range"] = columns["fire_range"][mask].sum() / max(mask.sum(), 1)
            expected[f"{name}_{singular}_kill"] = columns["kill_probability"][mask].sum() / max(mask.sum(), 1)
        enemy_offsets = offsets[(quadrants == index) & (team == 1)]
        nearest_enemy = min(enemy_offsets, key=lambda offset: offset @ offset, default=np.zeros(2))
        expected[f"{name}_enemy_projection"] = abs(nearest_enemy @ nearest_friend) / (math.hypot(*nearest_friend) or 1)
    return expected


@pytest.mark.parametrize(("width", "height", "sample_count"), [(9, 9, 150), (21, 12, 100), (1, 7, 10), (64, 64, 10)])
def test_team_inputs_match_the_reference_implementation(width, height, sample_count):
    rng = np.random.default_rng(width)
    for _ in range(sample_count):
        agent_count = rng.integers(2, min(12, width * height))
        columns = {"width": width, "height": height, "flag_x": rng.integers(width), "flag_y": rng.integers(height)}
        columns["x"], columns["y"] = np.divmod(rng.choice(width * height, agent_count, replace=False), height)
        columns["team"] = np.append(0, rng.integers(2, size=agent_count - 1))
        columns["controlled"] = 1 - columns["team"]
        columns["fire_range"] = rng.integers(9, size=agent_count)
        columns["kill_probability"] = rng.random(agent_count)
        actual = {name: values[0] for name, values in compute_inputs("team", *make_state(columns)).items()}
        assert actual == pytest.approx(compute_reference_team_inputs(columns), abs=1e-5)


def test_team_view_rejects_an_out_of_bounds_agent():
    columns = dict.fromkeys(("team", "y", "fire_range", "kill_probability", "flag_x", "flag_y"), 0)
    with pytest.raises(ProtocolError, match="0 <= x < width"):
        compute_inputs("team", *make_state(columns | {"controlled": 1, "x": [-3], "width": 5, "height": 5}))


def test_team_view_has_33_inputs_ending_with_the_previous_outputs():
    signature = make_scenario_arena("assault", 1, view="team").signature
    turns = play_scenario("assault", 1, make_random_network(signature), "decisions").turns
    assert len(signature.inputs) == 33
    assert turns.inputs[-3:, 0] == pytest.approx([1, 1, 0.01])
    assert np.array_equal(turns.inputs[-3:, 1:], turns.outputs[:, :-1])


def test_lagged_inputs_track_each_agent_as_others_are_removed():
    names = ("goal_distance", "previous_goal_distance", "previous_previous_goal_distance")
    turns = play_scenario("assault", 20, Constant(Signature({}, "agent", names)), "decisions").turns
    trajectory_ids = turns.compute_trajectory_ids()
    for trajectory_id in np.unique(trajectory_ids):
        current, lag_1, lag_2 = turns.inputs[:, trajectory_ids == trajectory_id].tolist()
        assert lag_1 == [current[0], *current[:-1]]
        assert lag_2 == [current[0], *lag_1[:-1]]


def sample_agent_columns(agent_count, rng):
    """Return agents on a 40 by 24 map, at multiples of 0.25, which are exact after shifting or scaling."""
    team = rng.integers(2, size=agent_count)
    return {
        "team": team,
        "controlled": 1 - team,
        "flag_x": 37,
        "flag_y": 2,
        "width": 40,
        "height": 24,
        "x": rng.integers(4 * 40, size=agent_count) / 4,
        "y": rng.integers(4 * 24, size=agent_count) / 4,
        "sensor_range": 5.1,
        "fire_range": rng.integers(1, 4, agent_count) + 0.1,
        "kill_probability": 0.5,
    }


@pytest.mark.slow
@pytest.mark.parametrize("agent_count", [12, 400])
@pytest.mark.parametrize("periods", [{"x": 40, "y": 24}, {"y": 24}, {"x": 40, "y": 8}], ids=str)
def test_agent_view_wraps_distances_at_periodic_boundaries(agent_count, periods):
    columns = sample_agent_columns(agent_count, np.random.default_rng(agent_count))
    actual = compute_inputs("agent", *make_state(columns, np.float64, periods=periods))
    is_friend = columns["team"] == 0

    def compute_distances(x, y):
        offsets = {"x": x - columns["x"][is_friend, None], "y": y - columns["y"][is_friend, None]}
        for axis, period in periods.items():
            offsets[axis] = (offsets[axis] + period / 2) % period - period / 2
        return np.hypot(*offsets.values())

    distances = compute_distances(columns["x"], columns["y"])
    assert actual["friends_seen"].tolist() == ((distances[:, is_friend] <= 5.1).sum(axis=1) - 1).tolist()
    assert actual["enemies_seen"].tolist() == (distances[:, ~is_friend] <= 5.1).sum(axis=1).tolist()
    assert actual["nearest_enemy"] == pytest.approx(
        np.where(distances <= 5.1, distances, 6.1)[:, ~is_friend].min(axis=1)
    )
    assert actual["goal_distance"] == pytest.approx(compute_distances(37, 2)[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("view", ["agent", "team"])
def test_inputs_are_translation_invariant_in_a_periodic_world(view):
    rng = np.random.default_rng(3)
    periods = {"x": 40, "y": 24}
    columns = sample_agent_columns(30, rng)
    columns["x"] += rng.random(30) / 8  # so that no two agents are exactly half a period distances
    columns["y"] += rng.random(30) / 8
    original_inputs = compute_inputs(view, *make_state(columns, np.float64, periods=periods))
    for dx, dy in rng.integers(-100, 100, (5, 2)):
        transformed_columns = {
            "x": columns["x"] + dx,
            "y": (columns["y"] + dy) % 24,
            "flag_x": (37 + dx) % 40,
            "flag_y": 2 + dy,
        }
        transformed_inputs = compute_inputs(
            view, *make_state(columns | transformed_columns, np.float64, periods=periods)
        )
        assert np.array(list(transformed_inputs.values())) == pytest.approx(
            np.array(list(original_inputs.values())), abs=1e-9
        )


def test_features_view_wraps_periodic_columns():
    inputs = compute_inputs("features", *make_state({"heading": [10, 370, -10, -350]}, periods={"heading": 360}))
    assert inputs["heading"].tolist() == [10, 10, -10, 10]


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 2.0**-50), (0, 2.0**30)])
def test_agent_inputs_are_translation_invariant_and_scale_equivariant(offset, scale):
    columns = sample_agent_columns(200, np.random.default_rng(0))
    transformed_columns = {name: offset + scale * columns[name] for name in ("x", "y", "flag_x", "flag_y")}
    transformed_columns |= {name: scale * columns[name] for name in ("sensor_range", "fire_range")}
    original_inputs = compute_inputs("agent", *make_state(columns, np.float64))
    transformed_inputs = compute_inputs("agent", *make_state(columns | transformed_columns, np.float64))
    for name in ("enemies_seen", "targets", "threats", "enemies_ahead", "enemy_toward_goal", "nearest_toward_goal"):
        assert transformed_inputs[name] == pytest.approx(original_inputs[name], abs=1e-5), name
    for name in ("nearest_enemy", "goal_distance", "team_distance", "team_toward_enemy", "team_toward_goal", "lead"):
        assert transformed_inputs[name] / scale == pytest.approx(original_inputs[name], abs=1e-5), name


@pytest.mark.slow
@pytest.mark.parametrize("scale", [2.0**-50, 1 / 40, 2.0**30])
def test_team_view_finds_the_home_quadrant_at_any_map_scale(scale):
    columns = {"team": [0, 0, 1], "controlled": [1, 1, 0], "fire_range": 1, "kill_probability": 1}
    lengths = {"x": [30, 32, 5], "y": [30, 31, 5], "width": 40, "height": 40, "flag_x": 20, "flag_y": 20}
    scaled_lengths = {name: scale * np.array(value) for name, value in lengths.items()}
    inputs = compute_inputs("team", *make_state(columns | scaled_lengths, np.float64))
    assert inputs["home_friends"][0] == 2
    assert inputs["far_enemies"][0] == 1
