"""Parses one line of assembly into an opcode, operands and modifiers."""

import re
from dataclasses import dataclass, replace
from functools import cache

from .errors import UnknownInstruction

# Scalar registers, numbered as in the instruction encoding. Accumulator registers follow the vector ones.
VCC, TTMP0, M0, NULL, EXEC, SCALAR_REGISTERS = 106, 108, 124, 125, 126, 128
FIRST_ACCUMULATOR, VECTOR_REGISTERS = 256, 512
# The high words of flat addresses that mean private memory and LDS. No global address has them.
PRIVATE_APERTURE, SHARED_APERTURE = 0x7FFF0001, 0x7FFF0002


@dataclass(frozen=True)
class Operand:
    #: "vector" or "scalar" registers; an inline "integer" or "float"; a 32-bit "literal"; or "off" for none.
    kind: str
    #: The first register's number, or the constant.
    value: int | float = 0
    words: int = 1
    high_half: bool = False
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


NAMED_OPERANDS = {
    "vcc": Operand("scalar", VCC, 2),
    "vcc_lo": Operand("scalar", VCC),
    "vcc_hi": Operand("scalar", VCC + 1),
    "exec": Operand("scalar", EXEC, 2),
    "exec_lo": Operand("scalar", EXEC),
    "exec_hi": Operand("scalar", EXEC + 1),
    "m0": Operand("scalar", M0),
    "null": Operand("off"),
    "off": Operand("off"),
    "src_private_base": Operand("integer", PRIVATE_APERTURE << 32),
    "src_shared_base": Operand("integer", SHARED_APERTURE << 32),
}
REGISTER_FILES = {"v": ("vector", 0), "a": ("vector", FIRST_ACCUMULATOR), "s": ("scalar", 0), "ttmp": ("scalar", TTMP0)}
DECORATIONS = (
    (re.compile(r"-([vsa|].*)|neg\((.*)\)"), {"negated": True}),
    (re.compile(r"\|(.*)\|"), {"absolute": True}),
    (re.compile(r"sext\((.*)\)"), {"sign_extended": True}),
    (re.compile(r"(v\d+)\.h"), {"high_half": True}),
    (re.compile(r"(v\d+)\.l|lit\((.*)\)"), {}),
)
REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])")
# A word, with whatever it holds in brackets.
TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
ENCODING_SUFFIX = re.compile(r"(_e32|_e64|_sdwa|_dpp)+$")


@cache
def parse_operand(text):
    """The operand that some text names, or None if it is no operand."""
    if text in NAMED_OPERANDS:
        return NAMED_OPERANDS[text]
    if register := REGISTER.fullmatch(text):
        kind, base = REGISTER_FILES[register[1]]
        first = int(register[2] or register[3])
        return Operand(kind, base + first, int(register[4] or first) - first + 1)
    if re.fullmatch(r"-?0x[0-9a-f]+", text):
        return Operand("literal", int(text, 16))
    if re.fullmatch(r"-?\d+", text):
        return Operand("integer", int(text))
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand("float", float(text))
    for pattern, changes in DECORATIONS:
        if (match := pattern.fullmatch(text)) and (inner := parse_operand(match[match.lastindex])):
            return replace(inner, **changes)
    return None


class Instruction:
    """Whoever gives an instruction its meaning takes the modifiers that it honours. Any left over are an error."""

    def __init__(self, text, card):
        self.text, self.card = text, card
        mnemonic, *tokens = TOKEN.findall(text)
        self.opcode = ENCODING_SUFFIX.sub("", mnemonic)
        self.operands, self._modifiers = [], {}
        for token in tokens:
            if operand := parse_operand(token):
                self.operands.append(operand)
            else:
                name, _, value = token.partition(":")
                self._modifiers[name] = value or True

    def take(self, name, default=None):
        return self._modifiers.pop(name, default)

    def take_number(self, name, default=0):
        return int(self.take(name, str(default)), 0)

    def take_list(self, name, default):
        """A modifier such as op_sel:[0,1], completed from `default`."""
        given = [int(item) for item in re.findall(r"\d+", self.take(name, ""))]
        return given + list(default[len(given) :])

    def ignore(self, *names):
        for name in names:
            self.take(name)

    def ignore_everything(self):
        self._modifiers.clear()

    def unknown(self, what):
        return UnknownInstruction(f"unknown {what} in `{self.text}` on {self.card.arch}")

    def check_all_taken(self):
        if self._modifiers:
            raise self.unknown(f"modifier {', '.join(self._modifiers)}")
