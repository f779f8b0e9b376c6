"""What the simulator raises. It never guesses: whatever it does not know or cannot allow is one of these."""


class SimulationError(Exception):
    """The simulated program cannot go on."""


class UnknownInstruction(SimulationError):
    """An opcode, operand or modifier that the tables do not describe."""


class MemoryFault(SimulationError):
    """An access outside every live allocation."""
