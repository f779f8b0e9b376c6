"""What is compiled into the product kernel: number formats, the shape of a block's work, and its shared memory.

Types go by their PTX names. A token is a row of `a`, and a column is one of `b`.
"""

from dataclasses import dataclass

from unigemm.layout import PACKED_K

TILE_COLUMNS = 16  # in one record of the packing: the rows of one warp's matrix instruction
STEP = PACKED_K  # values of k in one record
CODE_BYTES = TILE_COLUMNS * STEP // 2
FRAGMENT_TOKENS = 8  # a fragment of sums is one tile by this many tokens, four floats to a lane
FRAGMENT_BYTES = 4 * TILE_COLUMNS * FRAGMENT_TOKENS
BOX_ROW_BYTES = 128  # of what the copy engine moves and swizzles
WARPS = 16  # the last four fetch, and eight or twelve multiply
SHARED_BYTES = {1: 227 * 1024, 2: 113 * 1024}  # for a block, by how many share a multiprocessor

_TYPE_BYTES = {"e4m3": 1, "e5m2": 1, "f16": 2, "bf16": 2, "f32": 4}
BARRIER_BYTES = 8
_FETCHER_REGISTERS = 24
_MOST_STAGES = 32
_NARROWEST = {16: 8, 64: 32, 128: 96, 192: 96, 256: 208}  # by the tokens of a block


def traded_registers(warps: int, multipliers: int, at_launch: int, kept_by_others: int) -> int:
    """For a thread that multiplies, once the other warps have given theirs up."""
    return (warps * at_launch - (warps - multipliers) * kept_by_others) // multipliers // 8 * 8


@dataclass(frozen=True)
class Record:
    """The format of one record of the packing: its codes, each group's 16 scales, then each group's 16 zero points."""

    scale: str
    group: int  # values of k that one stored scale covers
    zero: int | None  # the code that stands for 0, or None where each group has its own
    by_column: bool  # whether every record of a column holds the same scale

    @property
    def groups(self) -> int:
        return STEP // self.group

    @property
    def scale_bytes(self) -> int:
        return _TYPE_BYTES[self.scale]

    @property
    def folds(self) -> bool:
        """Whether scales can be folded into fp8 weights. The records are then followed by each column's exponent."""
        return self.zero == 8 and not self.by_column

    @property
    def scales_at(self) -> int:
        return CODE_BYTES

    @property
    def zeros_at(self) -> int:
        return CODE_BYTES + self.groups * TILE_COLUMNS * self.scale_bytes

    @property
    def nbytes(self) -> int:
        return self.zeros_at + (self.groups * TILE_COLUMNS if self.zero is None else 0)


@dataclass(frozen=True)
class Output:
    """The epilogue."""

    dtype: str
    token_scale: str | None  # "tensor" or "row"
    bias: str | None
    activation: str | None
    paired: bool  # whether an even column and the next can always be written as one aligned store

    @property
    def itemsize(self) -> int:
        return _TYPE_BYTES[self.dtype]

    @property
    def bias_bytes(self) -> int:
        return _TYPE_BYTES[self.bias] if self.bias else 0


@dataclass(frozen=True, kw_only=True)
class Formats:
    """The numbers that go in and come out."""

    a: str
    record: Record
    output: Output
    fast: bool  # whether fp8 sums may stay in the tensor cores' short accumulator

    @property
    def a_bytes(self) -> int:
        return _TYPE_BYTES[self.a]


@dataclass(frozen=True)
class Shape:
    """How a block divides its work."""

    warpgroups: bool  # whether warpgroups multiply (wgmma) or single warps do (mma)
    tokens: int
    tiles: int  # neighbouring ones that a warp multiplies: its strip
    strips: int
    ways: int  # warps that share a strip, each taking a part of k
    split: int = 1  # blocks of a cluster that share their strips, each taking a part of k
    resident: int = 1  # blocks on a multiprocessor; with 2, the next product fetches weights while this one runs
    staged: bool = False  # whether results leave through shared memory, while the next ones are computed
    grouped: bool = False  # whether offsets divide the tokens among the matrices of weights

    @property
    def block_tiles(self) -> int:
        return self.tiles * self.strips

    @property
    def parts(self) -> int:
        """Into how many parts k is divided."""
        return self.ways * self.split

    @property
    def sharers(self) -> int:
        """The blocks that `kernels.ring` fills with the same tokens."""
        return 1

    @property
    def multipliers(self) -> int:
        """The warps that multiply."""
        return self.strips * self.ways

    @property
    def registers(self) -> int:
        """For each thread at launch."""
        return 65536 // (32 * WARPS * self.resident)

    @property
    def fetcher_registers(self) -> int:
        return _FETCHER_REGISTERS

    @property
    def multiplier_registers(self) -> int:
        return traded_registers(WARPS, self.multipliers, self.registers, self.fetcher_registers)

    @property
    def grain(self) -> int:
        """Tokens from one width to the next. A group's are also fetched so many at a time."""
        return max(FRAGMENT_TOKENS, min(self.tokens // 2, 32 if self.tokens <= 192 else 16))

    @property
    def narrowest(self) -> int:
        """The kernel has instructions for each width from this many tokens up, and an item's height chooses one."""
        return self.grain if self.grouped else _NARROWEST.get(self.tokens, self.tokens)

    @property
    def box_bytes(self) -> int:
        return self.tokens * BOX_ROW_BYTES

    @property
    def parked_bytes(self) -> int:
        """One warp's sums."""
        return self.tiles * self.tokens // FRAGMENT_TOKENS * FRAGMENT_BYTES


@dataclass(frozen=True)
class Variant(Formats, Shape):
    """One compiled kernel.

    Its shared memory holds the stages' tokens, the staged results, the stages' records, the staged token scales and
    the barriers, in this order. Parked sums take the place of the stages.
    """

    @property
    def name(self) -> str:
        """Such as "hopper wgmma 16x64 by 2x2": tokens by columns, and k's parts in a block by blocks in a cluster."""
        block = f"hopper {'wgmma' if self.warpgroups else 'mma'} {self.tokens}x{self.block_tiles * TILE_COLUMNS}"
        parts = f" by {self.ways}x{self.split}" * (self.parts > 1)
        return block + parts + " folded" * (self.scaling == "folded") + " grouped" * self.grouped

    @property
    def warps(self) -> int:
        return WARPS

    @property
    def weights(self) -> str:
        """The type that codes are widened to. Single warps have no fp8 instruction; float16 holds every fp8 value."""
        if self.a_bytes == 2:
            return self.a
        return "e4m3" if self.warpgroups else "f16"

    @property
    def scaling(self) -> str:
        """What scales multiply: each "group"'s sums, 16-bit "weights", fp8 ones ("folded"), or the final "totals"."""
        if self.warpgroups and self.record.by_column:
            # Plain additions never yield, so that warpgroups with one batch to a step can fall into step and stay so.
            return "group" if self.a_bytes == 1 and not self.fast and 96 <= self.tokens <= 192 else "totals"
        if self.warpgroups and self.fast:
            return "folded"
        # A weight is rounded only once if its scale already has the activations' type.
        return "weights" if self.warpgroups and self.record.scale == self.a else "group"

    @property
    def promoted(self) -> bool:
        """Whether the tensor cores sum one group at a time, which is then added to totals in float32."""
        return self.scaling == "group" or (self.weights == "e4m3" and not self.fast)

    @property
    def batch(self) -> int:
        """Values of k between a warpgroup's waits. Wide sums leave registers for only four instructions' weights."""
        return min(self.record.group, STEP if self.a_bytes == 1 or self.tokens <= 32 else STEP // 2)

    @property
    def batches(self) -> int:
        """In a stage."""
        return self.tiles * STEP // self.batch

    @property
    def instructions(self) -> int:
        """Along k, in a batch."""
        return self.batch * self.a_bytes // 32

    @property
    def lead(self) -> int:
        """Instructions whose weights are widened before a batch starts. Long 16-bit ones hide those of the next."""
        return 1 if self.a_bytes == 2 and self.tokens >= 128 and self.multipliers == 8 else self.instructions

    @property
    def loads_early(self) -> bool:
        """Whether there are registers to load the next batch while one runs."""
        return self.multipliers == 8 or not self.promoted

    @property
    def token_stage_bytes(self) -> int:
        return self.box_bytes * self.a_bytes

    @property
    def record_stage_bytes(self) -> int:
        return self.block_tiles * (self.record.nbytes + TILE_COLUMNS * (self.scaling == "folded"))

    @property
    def staging_bytes(self) -> int:
        return self.staged * self.multipliers // 4 * self.box_bytes

    @property
    def staged_scale_bytes(self) -> int:
        return (self.staged and self.output.token_scale == "row") * self.multipliers * self.tokens

    @property
    def stages(self) -> int:
        """As many as fit. A slot must always serve the same way, or that way could mistake its barrier's phase."""
        room = SHARED_BYTES[self.resident] - self.staging_bytes - self.staged_scale_bytes
        fit = room // (self.token_stage_bytes + self.record_stage_bytes + 2 * BARRIER_BYTES)
        return min(fit, _MOST_STAGES) // self.ways * self.ways

    @property
    def token_fetchers(self) -> int:
        """Warps that take turns to fetch tokens: one alone is too slow for short steps."""
        return 2 if self.stages % 2 == 0 and self.parts > 1 else 1

    @property
    def staging_at(self) -> int:
        return self.stages * self.token_stage_bytes

    @property
    def records_at(self) -> int:
        return self.staging_at + self.staging_bytes

    @property
    def staged_scales_at(self) -> int:
        return self.records_at + self.stages * self.record_stage_bytes

    @property
    def barriers_at(self) -> int:
        parked = self.multipliers * self.parked_bytes if self.parts > 1 else 0
        return max(self.staged_scales_at + self.staged_scale_bytes, parked)

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + 2 * self.stages * BARRIER_BYTES
