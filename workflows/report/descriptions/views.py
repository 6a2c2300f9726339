"""Descriptions of the built-in views and their inputs."""

from ....bridge.protocol.field_documentation import FieldDocumentation

DISTANCE_UNIT = "units of distance"
"""A placeholder that `Glossary` replaces with the unit of the simulator's `x` column, if that is documented."""

VIEW_DESCRIPTIONS = {
    "agent": "Each agent decides for itself, from what it and its side have sensed.",
    "team": "One decision serves the whole team, from counts in the four quadrants about the flag.",
    "features": "Each agent decides for itself, from the numbers that the simulator sends.",
}

_TEAM_SIZE_DOCS = {
    "friends_alive": FieldDocumentation("how many of its team are alive", "agents", 1),
    "enemies_alive": FieldDocumentation("how many enemies are alive", "agents", 0),
}
_NO_ENEMY_NOTE = "just beyond sensor range when it sees none"
_COSINE_NOTE = "1 is towards the goal, 0 to the side or none seen, and -1 behind"

_AGENT_VIEW_DOCS = _TEAM_SIZE_DOCS | {
    "enemies_seen": FieldDocumentation("how many enemies it senses", "agents", 0),
    "friends_seen": FieldDocumentation("how many friends are in its sensor range", "agents", 0),
    "in_contact": FieldDocumentation("1 if it senses an enemy, and otherwise 0", "", 0, 1),
    "nearest_enemy": FieldDocumentation(
        f"the distance to the nearest enemy that it senses; {_NO_ENEMY_NOTE}", DISTANCE_UNIT, 0
    ),
    "enemy_distance": FieldDocumentation(
        f"the distance to the centre of the enemies that it senses; {_NO_ENEMY_NOTE}", DISTANCE_UNIT, 0
    ),
    "team_distance": FieldDocumentation("the distance to its team's centre", DISTANCE_UNIT, 0),
    "team_toward_enemy": FieldDocumentation(
        "how far its team's centre lies towards the enemies that it senses; below 0, it is in front", DISTANCE_UNIT
    ),
    "team_spread": FieldDocumentation("the mean distance of its team from their centre", DISTANCE_UNIT, 0),
    "team_in_contact": FieldDocumentation("the fraction of its team who sense an enemy", "", 0, 1),
    "lead": FieldDocumentation("how much nearer it is to an enemy than its team are on average", DISTANCE_UNIT),
    "goal_distance": FieldDocumentation("the distance to its goal", DISTANCE_UNIT, 0),
    "team_toward_goal": FieldDocumentation(
        "how far its team's centre lies towards the goal; below 0, it is ahead", DISTANCE_UNIT
    ),
    "enemies_ahead": FieldDocumentation(
        "how many of the enemies that it senses are on the goal's side of it", "agents", 0
    ),
    "enemy_toward_goal": FieldDocumentation(
        f"the direction of the centre of the enemies sensed: {_COSINE_NOTE}", "cosine", -1, 1
    ),
    "nearest_toward_goal": FieldDocumentation(f"the direction of the nearest enemy: {_COSINE_NOTE}", "cosine", -1, 1),
    "targets": FieldDocumentation("how many enemies it senses within its fire range", "agents", 0),
    "friends_near": FieldDocumentation("how many friends are within its fire range", "agents", 0),
    "threats": FieldDocumentation("how many of the enemies that it senses have it in their fire range", "agents", 0),
    "under_fire": FieldDocumentation("1 if an enemy that it senses has it in range, and otherwise 0", "", 0, 1),
    "range_advantage": FieldDocumentation("its fire range less the mean of the enemy's", DISTANCE_UNIT),
    "kill_advantage": FieldDocumentation("its hit probability less the mean of the enemy's", "", -1, 1),
    "time_used": FieldDocumentation("the fraction of the allowed turns that has passed", "", 0, 1),
}

_QUADRANT_DESCRIPTIONS = {
    "home": "the quadrant about the flag that holds its team's centre of force",
    "left": "the next quadrant clockwise from its team's own",
    "far": "the quadrant across the flag from its team's own",
    "right": "the next quadrant anticlockwise from its team's own",
}
_QUADRANT_INPUT_DOCS = {
    "friends": FieldDocumentation("how many of its team are in {}", "agents", 0),
    "enemies": FieldDocumentation("how many enemies are in {}", "agents", 0),
    "friend_range": FieldDocumentation("the mean fire range of its team in {}", DISTANCE_UNIT, 0),
    "enemy_range": FieldDocumentation("the mean fire range of the enemies in {}", DISTANCE_UNIT, 0),
    "friend_kill": FieldDocumentation("the mean hit probability of its team in {}", "", 0, 1),
    "enemy_kill": FieldDocumentation("the mean hit probability of the enemies in {}", "", 0, 1),
    "enemy_projection": FieldDocumentation(
        "how far from the flag the enemy nearest to it stands, along the line to the nearest friend, in {}",
        DISTANCE_UNIT,
    ),
}
_TEAM_VIEW_DOCS = _TEAM_SIZE_DOCS | {
    f"{quadrant}_{name}": entry._replace(meaning=entry.meaning.format(location))
    for quadrant, location in _QUADRANT_DESCRIPTIONS.items()
    for name, entry in _QUADRANT_INPUT_DOCS.items()
}

INPUT_DOCS = {"agent": _AGENT_VIEW_DOCS, "team": _TEAM_VIEW_DOCS, "features": {}}
"""The inputs that each view computes. A view may also pass through columns of the simulator."""
