"""Descriptions of the grid world and its fields. They must agree with docs/grid-world.md."""

from collections.abc import Container

from ....bridge.protocol.field_documentation import FieldDocumentation
from ....simulator.grid.settings import TRIGGER_EVENTS, GridSettings
from ..number_format import format_number

DISTANCE_UNIT = "cells"

SUMMARY = (
    "Blue and red agents stand on a grid. On each turn every agent stays or steps to a neighbouring cell, drawn or "
    "repelled by its goal and by the agents that it senses, and then shoots at an enemy in range. A policy does not "
    "choose the steps: it sets the parameters by which an agent weighs them."
)

_PARAMETER_DOCS = {
    "r": FieldDocumentation(
        "how a pull fades with distance: at 0 far things pull as hard as near ones, at 1 as 1 / distance"
    ),
    "alpha": FieldDocumentation(
        "how a crowd pulls: at 0 the pulls of the agents sensed add up, at 1 they are averaged"
    ),
    "tau": FieldDocumentation(
        "the randomness of steps: an agent takes its best step if tau is far below the pulls, and a random "
        "one if it is far above"
    ),
    "enemy_weight": FieldDocumentation("the pull of the enemies sensed; below 0 they repel"),
    "friend_weight": FieldDocumentation("the pull of the friends sensed; below 0 they repel"),
    "flag_weight": FieldDocumentation("the pull of the agent's goal"),
    "awareness_weight": FieldDocumentation(
        "the pull of a place where its side saw an enemy, while it senses none itself"
    ),
    "message_weight": FieldDocumentation("the pull of an enemy that it has been told of, while it senses none itself"),
    "advance": FieldDocumentation("with fewer friends than this in sensor range, the goal repels", "agents"),
    "cluster": FieldDocumentation("with this many friends in sensor range, they no longer pull", "agents"),
    "combat": FieldDocumentation("enemies repel unless its side outnumbers those sensed by this many", "agents"),
    **{
        f"{event}_turns": FieldDocumentation(f"how long the trigger {event} lasts", "turns") for event in TRIGGER_EVENTS
    },
}

_COLUMN_DOCS = {
    "x": FieldDocumentation("its position, from the left", DISTANCE_UNIT, 0),
    "y": FieldDocumentation("its position, from the bottom", DISTANCE_UNIT, 0),
    "width": FieldDocumentation("the map's width", DISTANCE_UNIT, 1),
    "height": FieldDocumentation("the map's height", DISTANCE_UNIT, 1),
    "flag_x": FieldDocumentation("the flag's position, from the left", DISTANCE_UNIT, 0),
    "flag_y": FieldDocumentation("the flag's position, from the bottom", DISTANCE_UNIT, 0),
    "goal_x": FieldDocumentation("its goal's position, from the left", DISTANCE_UNIT, 0),
    "goal_y": FieldDocumentation("its goal's position, from the bottom", DISTANCE_UNIT, 0),
    "turn": FieldDocumentation("the turns played so far", "turns", 0),
    "turns": FieldDocumentation("the most turns that an episode may have", "turns", 1),
    "team": FieldDocumentation("0 for blue and 1 for red", "", 0, 1),
    "squad": FieldDocumentation("its squad, by its index in the scenario from 0", "", 0),
    "sensor_range": FieldDocumentation("how far it senses", DISTANCE_UNIT, 0),
    "fire_range": FieldDocumentation("how far it shoots", DISTANCE_UNIT, 0),
    "kill_probability": FieldDocumentation("the probability that a shot hits", "", 0, 1),
    "health": FieldDocumentation("the hits that it would take to kill it", "hits", 1),
    "waypoints_left": FieldDocumentation("how many waypoints it has yet to reach", "", 0),
    "seen": FieldDocumentation("1 if an enemy sensed it in the last turn", "", 0, 1),
    "going": FieldDocumentation("what the ground that it stands on multiplies its pace by", "", 0),
    "cover": FieldDocumentation("the fraction of hits that it escapes where it stands", "", 0, 1),
    "concealment": FieldDocumentation("its probability of being hidden where it stands", "", 0, 1),
    "sighting_distance": FieldDocumentation(
        "the distance to the remembered sighting of an enemy that weighs most", DISTANCE_UNIT, 0
    ),
    "sighting_freshness": FieldDocumentation(
        "how fresh that sighting is: 1 when new, and 0 when there is none", "", 0, 1
    ),
    "message_distance": FieldDocumentation(
        "the distance to the enemy last reported to it; the map's diagonal if none", DISTANCE_UNIT, 0
    ),
    "message_toward_goal": FieldDocumentation(
        "that enemy's direction: 1 is towards the goal, and -1 behind", "cosine", -1, 1
    ),
    "message_enemies": FieldDocumentation("how many enemies the sender of its last message sensed", "agents", 0),
    "message_freshness": FieldDocumentation(
        "how fresh its last message is: 1 on arrival, and 0 when there is none", "", 0, 1
    ),
    "message_age": FieldDocumentation("the time since the sighting in its last message, delay included", "turns", 0),
    "trigger_turns_left": FieldDocumentation("how long its squad's trigger still runs", "turns", 0),
}

_FLAG_DISTANCE_SUFFIX = "to the flag at the end; the map's diagonal if no blue agent lives"
_OUTCOME_DOCS = {
    "score": FieldDocumentation("1 for success, plus at most 0.05 for progress towards it"),
    "blue_alive": FieldDocumentation("the blue agents alive at the end", "agents"),
    "red_alive": FieldDocumentation("the red agents alive at the end", "agents"),
    "turns": FieldDocumentation("how long the episode lasted", "turns"),
    "agent_steps": FieldDocumentation("the living agents of each turn, added up: the simulator's work"),
    "nearest_distance": FieldDocumentation(f"the nearest blue agent's distance {_FLAG_DISTANCE_SUFFIX}", DISTANCE_UNIT),
    "farthest_distance": FieldDocumentation(
        f"the farthest blue agent's distance {_FLAG_DISTANCE_SUFFIX}", DISTANCE_UNIT
    ),
    "mean_distance": FieldDocumentation(f"blue's mean distance {_FLAG_DISTANCE_SUFFIX}", DISTANCE_UNIT),
    "survivor_ratio": FieldDocumentation("blue survivors for each red one, counting at least one red"),
}

VARIABLE_DOCS = (
    _PARAMETER_DOCS
    | _COLUMN_DOCS
    | {f"outcomes.{name}": entry._replace(low=0) for name, entry in _OUTCOME_DOCS.items()}
)

_SETTING_DOCS = VARIABLE_DOCS | {
    "map.width": _COLUMN_DOCS["width"],
    "map.height": _COLUMN_DOCS["height"],
    "flag.x": _COLUMN_DOCS["flag_x"],
    "flag.y": _COLUMN_DOCS["flag_y"],
    "flag.radius": FieldDocumentation("how near counts as being at the flag", DISTANCE_UNIT),
    "success": FieldDocumentation("what blue must do to succeed"),
    "min_survivors": FieldDocumentation("the fraction of blue that must live for all to count as at the flag"),
    "min_exchange": FieldDocumentation("how many times its own losses blue must inflict"),
    "move_rule": FieldDocumentation("how pulls are turned into the probabilities of steps"),
    "precision": FieldDocumentation("how much worse than the best a step may be, under the move rule mana"),
    "threshold": FieldDocumentation(
        "the distance beyond which a pull is reversed, under the move rule mana", DISTANCE_UNIT
    ),
    "awareness_turns": FieldDocumentation("how long a side remembers a sighting", "turns"),
    "message_turns": FieldDocumentation("how long a message is remembered", "turns"),
    "range": FieldDocumentation("how far a message carries", DISTANCE_UNIT),
    "delay": FieldDocumentation("how long a message takes", "turns"),
    "loss": FieldDocumentation("the probability that a message is lost"),
    "count": FieldDocumentation("how many agents there are", "agents"),
    "start.x": FieldDocumentation("the centre of the start square, from the left", DISTANCE_UNIT),
    "start.y": FieldDocumentation("the centre of the start square, from the bottom", DISTANCE_UNIT),
    "start.spread": FieldDocumentation("how far the start square reaches from its centre", DISTANCE_UNIT),
    "goal": FieldDocumentation("whether the agents make for the flag or keep to their start"),
    "sensor_range": FieldDocumentation("how far an agent senses", DISTANCE_UNIT),
    "fire_range": FieldDocumentation("how far an agent shoots", DISTANCE_UNIT),
    "move_range": FieldDocumentation("an agent's pace", "steps a turn"),
    "hits_to_kill": FieldDocumentation("the hits that kill an agent", "hits"),
    "shots_per_turn": FieldDocumentation("how often an agent shoots", "shots a turn"),
    "going": FieldDocumentation("what the ground multiplies an agent's pace by"),
    "cover": FieldDocumentation("the fraction of hits that an agent escapes there"),
    "concealment": FieldDocumentation("an agent's probability of being hidden there"),
}


def describe_factor(path: str) -> FieldDocumentation | None:
    """Return the documentation of the scenario setting at the dotted `path`, or None if it is unknown."""
    match path.split("."):
        case ["squads", squad, "triggers", event, "turns"]:
            return FieldDocumentation(f"how long the trigger {event} lasts, in the squad {squad}", "turns")
        case ["squads", squad, "triggers", event, setting]:
            entry = _SETTING_DOCS.get(setting)
            scope = f"for the squad {squad} while its trigger {event} runs"
        case ["squads", squad, "waypoints", _, "radius"]:
            return FieldDocumentation(f"how near the squad {squad} must come to this waypoint", DISTANCE_UNIT)
        case ["squads", squad, "waypoints", _, axis]:
            return FieldDocumentation(f"the {axis} of this waypoint of the squad {squad}", DISTANCE_UNIT)
        case ["squads", squad, "links", receivers, setting]:
            entry = _SETTING_DOCS.get(setting)
            scope = f"from the squad {squad} to {receivers}"
        case ["squads", squad, *setting_path]:
            entry = _SETTING_DOCS.get(".".join(setting_path))
            scope = f"for the squad {squad}"
        case ["terrain", "legend", terrain_type, setting]:
            entry = _SETTING_DOCS.get(setting)
            scope = f"on {terrain_type}"
        case _:
            return _SETTING_DOCS.get(path)
    return entry._replace(meaning=f"{scope}: {entry.meaning}") if entry else None


def describe_success_criterion(settings: GridSettings, factor_names: Container[str]) -> str:
    """Describe the blue team's success criterion. A setting in `factor_names` is shown by name instead of by value."""

    def format_setting(path: str, value: float) -> str:
        return path if path in factor_names else format_number(value)

    radius = format_setting("flag.radius", settings.flag.radius)
    turns = format_setting("turns", settings.turns)
    proximity_text = f"within {radius} cells of the flag" if radius != "0" else "on the flag"
    survivor_text = "the fraction min_survivors" if "min_survivors" in factor_names else f"{settings.min_survivors:.0%}"
    min_exchange = format_setting("min_exchange", settings.min_exchange)
    criteria = {
        "any_at_flag": f"a blue agent gets {proximity_text}",
        "all_at_flag": f"all living blue agents are {proximity_text} at once, "
        f"and at least {survivor_text} of blue are alive",
        "exchange_ratio": f"red's losses at the end are at least {min_exchange} times "
        "blue's (counted as at least one), and a blue agent lives",
        "destroy_enemy": "every red agent is killed while a blue one lives",
    }
    if "success" in factor_names:
        return f"blue meets the criterion that the factor success names, within {turns} turns"
    return f"{criteria[settings.success]}, within {turns} turns"
