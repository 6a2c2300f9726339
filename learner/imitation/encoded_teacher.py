"""Imitation of a teacher on encoded inputs, so that a student can copy what it does with a missing reading."""

from collections.abc import Callable
from typing import Any

from ..policies import Network, Policy, RuleList
from ..training.arena import Arena
from ..training.encoded_run import run_with_encoded_inputs
from ..trajectories.turns import Turns
from .dataset import SignatureAdapter


def imitate_with_encoded_inputs[ResultT](
    imitate: Callable[..., ResultT], teacher: Policy, arena: Arena, turns: Turns | None = None, **options: Any
) -> ResultT:
    """Return `imitate(teacher, arena, turns=turns, **options)`, with the teacher's non-finite inputs encoded.

    A network or a rule list is passed unchanged, because extractors read its structure. A network treats a missing
    input as its mean, which is what the arena imputes.
    """

    def imitate_on_arena(encoded_arena: Arena) -> ResultT:
        signature = encoded_arena.history.input_encodings.encode_signature(teacher.signature)
        if signature == teacher.signature:
            return imitate(teacher, encoded_arena, turns=turns, **options)
        return imitate(SignatureAdapter(teacher, signature), encoded_arena, turns=None, **options)

    if isinstance(teacher, Network | RuleList):
        return imitate(teacher, arena, turns=turns, **options)
    return run_with_encoded_inputs(imitate_on_arena, arena)
