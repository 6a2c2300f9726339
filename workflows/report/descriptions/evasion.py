"""Descriptions of the evasion game and its fields."""

from ....bridge.protocol.field_documentation import FieldDocumentation

SUMMARY = (
    "A plane dodges a rocket that is faster than it, but slows whenever it steers. On each turn the plane chooses how "
    "to turn and how fast to fly, and the rocket then steers towards it. A length is what the plane covers in a "
    "turn at full speed."
)

_SPEED_UNIT = "lengths a turn"

VARIABLE_DOCS = {
    "distance": FieldDocumentation("the distance to the rocket", "11 lengths", 0),
    "bearing": FieldDocumentation(
        "where the rocket is, from the plane's heading: 0 ahead, and 1 or -1 behind", "180°", -1, 1
    ),
    "pursuer_speed": FieldDocumentation("the rocket's speed", f"2.2 {_SPEED_UNIT}", 0),
    "turn": FieldDocumentation("how far the plane turns", "degrees"),
    "speed": FieldDocumentation("how fast the plane flies", _SPEED_UNIT),
    "factors.bearing_steps": FieldDocumentation("how far from dead astern the rocket may start", "steps of 18°"),
    "factors.distance": FieldDocumentation("how far away the rocket starts", "lengths"),
    "factors.distance_spread": FieldDocumentation("the fraction by which that distance varies at random"),
    "factors.pursuer_speed": FieldDocumentation("the rocket's speed at the start", _SPEED_UNIT),
    "factors.speed_spread": FieldDocumentation("the fraction by which that speed varies at random"),
    "factors.turns": FieldDocumentation("how long the plane must last", "turns"),
    "success": FieldDocumentation(
        "the plane escapes: it lasts until the rocket is slower than it, or until time is up"
    ),
    "score": FieldDocumentation("1 for an escape, plus at most 0.05 for lasting long", "", 0, 1.05),
    "turns": FieldDocumentation("how long the episode lasted", "turns", 1),
}
