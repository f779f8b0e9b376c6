"""What is compiled into the dense kernel, and how it lays out its shared memory."""

from dataclasses import dataclass

from unigemm import GemmSpec
from unigemm.layout import Block, ceil_div
from unigemm_triton.hopper.variants import BARRIER_BYTES, SHARED_BYTES, traded_registers
from unigemm_triton.hopper.variants import BOX_ROW_BYTES as BOX_ROW_BYTES  # of k, for each part in a stage

WIDTH = 128  # the columns of a block
BOX_ROWS = 64  # that one copy fetches, and one warpgroup multiplies
STRIP_ROWS = 16  # that one warp multiplies
LOW_PART_FACTOR = 2.0**11  # lifts the second float16 part to the size of the first, clear of the subnormals


@dataclass(frozen=True)
class Formats:
    """The numbers that the kernel reads and writes. Types have their names in PTX."""

    a: str
    b: str
    parts: int  # narrow numbers that add up to one element
    a_block: Block | None  # that one float32 scale covers, as (rows of a, k)
    b_block: Block | None  # likewise, as (columns of b, k)
    a_scales_copied: bool  # whether the copy engine can bring each step's scales of a, which is quicker than threads
    c: str | None
    bias: str | None
    activation: str | None
    d: str
    paired: bool  # whether two neighbours in a row of d can be stored as one
    staged: bool  # whether results leave through shared memory, while the next ones are computed

    @property
    def step(self) -> int:
        """The values of k in a stage."""
        return BOX_ROW_BYTES if self.parts == 1 else BOX_ROW_BYTES // 2

    @property
    def a_scaling(self) -> str | None:
        """What a's scales multiply: the "sums" of each step, or the "totals" at the end."""
        return self.a_block and ("sums" if self.a_block[1] > 0 else "totals")

    @property
    def a_scales_gathered(self) -> bool:
        """Whether two more warps fetch each step's scales of a."""
        return self.a_scaling == "sums" and not self.a_scales_copied

    @property
    def b_scaling(self) -> str | None:
        return self.b_block and ("sums" if self.b_block[1] > 0 else "totals")


@dataclass(frozen=True)
class Variant(Formats):
    """One compiled kernel.

    Its shared memory holds the stages' values, the staged results, the stages' scales and the barriers, in this order.
    """

    height: int  # the rows of a block
    sharers: int  # blocks of a cluster that share their rows of a, each fetching a part of them for all

    warps = 16
    registers = 128  # for each thread at launch
    fetcher_registers = 32

    @property
    def name(self) -> str:
        """Such as "hopper dense 3 x bf16 128x128 paired"."""
        numbers = "fp8" if self.parts == 1 else f"{self.parts} x {self.a}"
        return f"hopper dense {numbers} {self.height}x{WIDTH}" + " paired" * (self.sharers > 1)

    @property
    def strips(self) -> int:
        """One for each warp that multiplies."""
        return self.height // STRIP_ROWS

    @property
    def ordered(self) -> bool:
        """Whether warpgroups take turns on the tensor cores. Long runs interleave well by themselves."""
        return self.parts == 1

    @property
    def multiplier_registers(self) -> int:
        return traded_registers(self.warps, self.strips, self.registers, self.fetcher_registers)

    @property
    def b_at(self) -> int:
        """Within a stage's values, which are each part of a and then each part of b."""
        return self.parts * self.height * BOX_ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.parts * (self.height + WIDTH) * BOX_ROW_BYTES

    @property
    def staged_strip_bytes(self) -> int:
        return self.staged * STRIP_ROWS * WIDTH * 2

    @property
    def stage_scale_bytes(self) -> int:
        """Those of a's rows, then the one of b, padded to 16 bytes."""
        return 4 * (self.height + 4) * ("sums" in (self.a_scaling, self.b_scaling))

    @property
    def stages(self) -> int:
        room = SHARED_BYTES[1] - self.strips * self.staged_strip_bytes
        return room // (self.stage_bytes + self.stage_scale_bytes + 2 * BARRIER_BYTES)

    @property
    def staging_at(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def scales_at(self) -> int:
        return self.staging_at + self.strips * self.staged_strip_bytes

    @property
    def barriers_at(self) -> int:
        return self.scales_at + self.stages * self.stage_scale_bytes

    @property
    def shared_bytes(self) -> int:
        return self.barriers_at + 2 * self.stages * BARRIER_BYTES


def variants_of(formats: Formats) -> list[Variant]:
    """fp8's short runs need a third warpgroup to keep the tensor cores busy. With parts, it would cost a stage."""
    heights = (192, 128) if formats.parts == 1 else (128,)
    return [Variant(**vars(formats), height=height, sharers=sharers) for height in heights for sharers in (1, 2)]


def item_grid(spec: GemmSpec, variant: Variant) -> tuple[int, int]:
    """How many items go down one result, and how many across it."""
    return ceil_div(spec.m, variant.height), ceil_div(spec.n, WIDTH * variant.sharers)
