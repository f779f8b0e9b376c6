"""What is compiled into the kernel. Types go by their PTX names. A token is a row of `a`, and a column one of `b`."""

from dataclasses import dataclass

from unigemm_triton.hopper.variants import BARRIER_BYTES, BOX_ROW_BYTES, SHARED_BYTES, traded_registers

MOST_STAGES = 8  # each has barriers to make before the first copy can start

_WARPGROUP_COLUMNS = 64
_STAGING_BYTES = 512  # for each warp: 16 tokens of its 16 columns


@dataclass(frozen=True, kw_only=True)
class Formats:
    """The arrays that go in and come out."""

    a: str
    b: str
    d: str
    token_scale: str | None
    column_scale: str | None
    bias: str | None
    activation: str | None
    row_major: bool  # whether the weights are contiguous along n, and not along k
    grouped: bool
    staged: bool  # whether results leave in vectors, by way of shared memory

    @property
    def itemsize(self) -> int:
        """Of `a` and of `b`."""
        return 2 if self.a in ("f16", "bf16") else 1

    @property
    def box_depth(self) -> int:
        """Values of k in one box of the copy engine."""
        return BOX_ROW_BYTES // self.itemsize


@dataclass(frozen=True)
class Shape:
    """How a block divides its work."""

    tokens: int
    warpgroups: int  # that multiply, each its own columns
    split: int  # blocks of a cluster that share their columns, each taking a part of k
    boxes: int  # along k, in one stage

    @property
    def columns(self) -> int:
        return self.warpgroups * _WARPGROUP_COLUMNS

    @property
    def multipliers(self) -> int:
        """The warps that multiply."""
        return 4 * self.warpgroups

    @property
    def warps(self) -> int:
        """Triton launches only powers of two. Two of the warps that do not multiply fetch."""
        return 2 * self.multipliers

    @property
    def resident(self) -> int:
        """Blocks on a multiprocessor. With 2, the next product starts while this one runs."""
        return 2 if self.warpgroups == 1 and self.tokens <= 64 else 1

    @property
    def shared_bytes(self) -> int:
        return SHARED_BYTES[self.resident]

    @property
    def registers(self) -> int:
        """For each thread at launch."""
        return 128

    @property
    def trades_registers(self) -> bool:
        """Whether the warps that multiply take registers from the others."""
        return self.tokens > 64

    @property
    def fetcher_registers(self) -> int:
        return 40

    @property
    def multiplier_registers(self) -> int:
        return traded_registers(self.warps, self.multipliers, self.registers, self.fetcher_registers)

    @property
    def warpgroup_box_bytes(self) -> int:
        return _WARPGROUP_COLUMNS * BOX_ROW_BYTES

    @property
    def token_box_bytes(self) -> int:
        return self.tokens * BOX_ROW_BYTES


@dataclass(frozen=True)
class Variant(Formats, Shape):
    """One compiled kernel. Its shared memory holds the stages, the staged results and the barriers, in this order."""

    @property
    def name(self) -> str:
        """Such as "streamed 16x64x256 by 2": a stage's most tokens, most columns and depth, then the parts of k."""
        return f"streamed {self.tokens}x{self.columns}x{self.depth}" + f" by {self.split}" * (self.split > 1)

    @property
    def depth(self) -> int:
        """Values of k in one stage."""
        return self.boxes * self.box_depth

    @property
    def rung(self) -> int:
        """An item is multiplied as if it had the next multiple of this many tokens. Only groups vary much."""
        return min(self.tokens, 64) if self.grouped else self.tokens

    @property
    def instruction_tokens(self) -> int:
        """The most in one instruction. The assembler wants its sums within the registers at launch."""
        return 128

    @property
    def boxes_at_once(self) -> int:
        """Between two waits for the tensor cores. Each fp8 box has sums of its own, which need registers."""
        return self.boxes if self.itemsize == 2 or self.tokens <= 32 else 1

    @property
    def copied_tokens(self) -> int:
        """A group's tokens are fetched this many at a time."""
        return 32

    @property
    def any_width(self) -> bool:
        """Whether blocks of columns may be narrower than they could be, so that their number suits the GPU."""
        return not (self.row_major or self.grouped)

    @property
    def barriers_at(self) -> int:
        return self.shared_bytes - 2 * BARRIER_BYTES * MOST_STAGES

    @property
    def staging_at(self) -> int:
        return self.barriers_at - self.staged * self.multipliers * _STAGING_BYTES


def plain_height(m: int, variant: Variant) -> int:
    """The tokens in a block of a plain product."""
    return m if m <= variant.tokens else (m + 1) // 2
