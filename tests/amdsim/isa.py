"""Gives a line of assembly its meaning: a step, which is a function that changes a wave."""

from functools import cache

from . import cross_lane, float8, load_store, matrix, scalar, vector
from .instruction import Instruction

BUILDERS = (
    vector.BUILDERS | scalar.BUILDERS | cross_lane.BUILDERS | float8.BUILDERS | load_store.BUILDERS | matrix.BUILDERS
)


@cache
def build_step(text, card):
    """The opcode and the step. Raises UnknownInstruction unless every part of the text is understood."""
    instruction = Instruction(text, card)
    if instruction.opcode not in BUILDERS:
        raise instruction.unknown("opcode")
    step = BUILDERS[instruction.opcode](instruction)
    instruction.check_all_taken()
    return instruction.opcode, step
