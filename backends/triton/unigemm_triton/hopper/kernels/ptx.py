"""Loads, stores, barriers and asynchronous copies, in PTX."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from unigemm_triton.hopper.kernels import compile_time, jit

# Opens a scope in which one lane of the warp, always the same, runs the instructions that are predicated on p.
_ELECTED = gl.constexpr("{.reg .pred p; elect.sync _|p, -1; @p ")


@compile_time
def operands(first: int, count: int) -> str:
    """A vector of consecutive operands."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


@compile_time
def repeated(constraint: str, count: int) -> str:
    return ",".join([constraint] * count)


@compile_time
def tied(count: int) -> str:
    """Constraints that put arguments in the registers of the first `count` results."""
    return ",".join(str(i) for i in range(count))


@jit
def execute(TEXT: gl.constexpr, CONSTRAINTS: gl.constexpr, arguments: gl.tuple) -> None:
    """Runs instructions that have no result. Their arguments are $1, $2 and so on."""
    gl.inline_asm_elementwise(TEXT + " // $0", "=r" + CONSTRAINTS, arguments, gl.int32, False, 1)


@jit
def in_place(TEXT: gl.constexpr, sums: gl.tuple, words: gl.tuple) -> gl.tuple:
    """Runs instructions across which no use of `sums` may move. Their operands are the sums, then the words."""
    CONSTRAINTS: gl.constexpr = repeated("=f", len(sums)) + ",r" * len(words) + "," + tied(len(sums))
    return gl.inline_asm_elementwise(TEXT, CONSTRAINTS, words + sums, (gl.float32,) * len(sums), False, 1)


@jit
def compute(TEXT: gl.constexpr, arguments: gl.tuple) -> gl.tensor:
    """A pure function of 32-bit words."""
    return gl.inline_asm_elementwise(TEXT, "=r," + repeated("r", len(arguments)), arguments, gl.int32, True, 1)


@jit
def permute(low: gl.tensor, high: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Four of eight bytes, one for each nibble of `selector`. A nibble's top bit spreads that byte's own."""
    return compute("prmt.b32 $0, $1, $2, $3;", (low, high, selector))


@jit
def special(NAME: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(f"mov.u32 $0, %{NAME};", "=r", [], gl.int32, True, 1)


@jit
def from_lane(word: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """That lane's word. A fixed lane tells the assembler that the word is uniform, which spares registers."""
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [word, lane], gl.int32, False, 1)


@jit
def warp_and_lane() -> gl.tuple:
    thread = special("tid.x")
    return from_lane(thread >> 5, 0), thread & 31


@jit
def declare_shared() -> None:
    """Triton names the launch's shared memory only in kernels that use it its way. This does, in a dead branch."""
    if special("nctaid.x") == 0:
        mbarrier.init(gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()), 1)


@jit
def shared_base() -> gl.tensor:
    """The start of shared memory, aligned to 1024 bytes. The shuffle stops it being worked out anew in loops."""
    TEXT: gl.constexpr = "mov.u32 $0, global_smem; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, True, 1)


@jit
def set_registers(DIRECTION: gl.constexpr, COUNT: gl.constexpr) -> None:
    TEXT: gl.constexpr = f"setmaxnreg.{DIRECTION}.sync.aligned.u32 {COUNT};"
    execute(TEXT, "", ())


@jit
def admit_next_kernel() -> None:
    execute("griddepcontrol.launch_dependents;", "", ())


@jit
def await_previous_kernel() -> None:
    """Before this, nothing may be written to global memory, and nothing read from it but the weights."""
    execute("griddepcontrol.wait;", "", ())


@compile_time
def _load_text(space: str, words: int, offset: int = 0) -> str:
    return f"ld.{space}{f'.v{words}' if words > 1 else ''}.b32 {operands(0, words)}, [${words} + {offset}];"


@jit
def load_shared(address: gl.tensor, WORDS: gl.constexpr) -> gl.tuple:
    CONSTRAINTS: gl.constexpr = repeated("=r", WORDS) + ",r"
    return gl.inline_asm_elementwise(_load_text("shared", WORDS), CONSTRAINTS, [address], (gl.int32,) * WORDS, False, 1)


@jit
def load_in_order(address: gl.tensor, OFFSET: gl.constexpr, WORDS: gl.constexpr) -> gl.tuple:
    """`load_shared` from `address` + OFFSET. Such loads are made, and arrive, in the order that they are written."""
    TEXT: gl.constexpr = _load_text("volatile.shared", WORDS, OFFSET)
    return gl.inline_asm_elementwise(TEXT, repeated("=r", WORDS) + ",r", [address], (gl.int32,) * WORDS, False, 1)


@jit
def load_shared_short(address: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [address], gl.int32, False, 1)


@jit
def load_matrices(address: gl.tensor) -> gl.tuple:
    """Lane 8i + g names 16 bytes of shared memory, and word t of them becomes result i of lane 4g + t."""
    TEXT: gl.constexpr = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,r", [address], (gl.int32,) * 4, False, 1)


@jit
def load_global(address: gl.tensor, mask: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """Two or four bytes, or 0 without the mask."""
    LOAD: gl.constexpr = "ld.global.u32" if BYTES == 4 else "ld.global.u16"
    TEXT: gl.constexpr = "{.reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p " + LOAD + " $0, [$1];}"
    return gl.inline_asm_elementwise(TEXT, "=&r,l,r", [address, gl.cast(mask, gl.int32)], gl.int32, False, 1)


@jit
def store_fragment(address: gl.tensor, sums: gl.tuple) -> None:
    execute("st.shared.v4.f32 [$1], {$2, $3, $4, $5};", ",r,f,f,f,f", (address,) + sums)


@jit
def load_fragment(address: gl.tensor, rank: gl.tensor, CLUSTER: gl.constexpr) -> gl.tuple:
    """Four floats from this block's shared memory, or in a cluster from that of block `rank`."""
    REMOTE: gl.constexpr = """{.reg .b32 at; mapa.shared::cluster.u32 at, $4, $5;
        ld.shared::cluster.v4.b32 {$0, $1, $2, $3}, [at];}"""
    TEXT: gl.constexpr = REMOTE if CLUSTER else _load_text("shared", 4)
    return gl.inline_asm_elementwise(TEXT, "=f,=f,=f,=f,r,r", [address, rank], (gl.float32,) * 4, False, 1)


@jit
def sync_lanes() -> None:
    execute("bar.warp.sync -1;", "", ())


@jit
def sync_warps(barrier: gl.tensor, WARPS: gl.constexpr) -> None:
    execute("bar.sync $1, $2;", ",r,n", (barrier, 32 * WARPS))


@jit
def release_warps(barrier: gl.tensor, WARPS: gl.constexpr) -> None:
    """Counts towards a `sync_warps` without waiting for it."""
    execute("bar.arrive $1, $2;", ",r,n", (barrier, 32 * WARPS))


@jit
def sync_cluster() -> None:
    """Waits for each thread of the cluster that has not exited."""
    execute("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", "", ())


@jit
def share_with_cluster() -> None:
    """After this, blocks can read each other's shared memory. A full fence would also wait for global memory."""
    execute("fence.release.sync_restrict::shared::cta.cluster;", "", ())
    sync_cluster()


@jit
def share_with_copy_engine() -> None:
    execute("fence.proxy.async.shared::cta;", "", ())


@jit
def init_barrier(barrier: gl.tensor, arrivals: gl.tensor) -> None:
    execute(_ELECTED + "mbarrier.init.shared::cta.b64 [$1], $2;}", ",r,r", (barrier, arrivals))


@jit
def publish_barriers() -> None:
    execute("fence.mbarrier_init.release.cluster;", "", ())
    share_with_copy_engine()


@jit
def await_phase(barrier: gl.tensor, phase: gl.tensor) -> None:
    TEXT: gl.constexpr = """{.reg .pred p;
        RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni RETRY;}"""
    execute(TEXT, ",r,r", (barrier, phase))


@jit
def arrive(barrier: gl.tensor, lane: gl.tensor, BLOCKS: gl.constexpr) -> None:
    """One arrival for the warp, on this barrier in its own block or in each of the cluster's BLOCKS blocks."""
    OWN: gl.constexpr = "{.reg .pred p; setp.eq.b32 p, $2, 0; @p mbarrier.arrive.shared::cta.b64 _, [$1];}"
    EACH: gl.constexpr = f"""{{.reg .pred p; .reg .b32 at; setp.lt.s32 p, $2, {BLOCKS};
        mapa.shared::cluster.u32 at, $1, $2; @p mbarrier.arrive.shared::cluster.b64 _, [at];}}"""
    execute(OWN if BLOCKS == 1 else EACH, ",r,r", (barrier, lane))


@jit
def cache_policy(read_once: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = """{.reg .pred p; .reg .b64 once, again; setp.ne.b32 p, $1, 0;
        createpolicy.fractional.L2::evict_first.b64 once, 1.0; createpolicy.fractional.L2::evict_normal.b64 again, 1.0;
        selp.b64 $0, once, again, p;}"""
    return gl.inline_asm_elementwise(TEXT, "=l,r", [read_once.to(gl.int32)], gl.int64, True, 1)


@jit
def expect_bytes(barrier: gl.tensor, count: gl.tensor) -> None:
    """Arrives on the barrier, whose phase then also waits for `count` bytes of copies."""
    execute(_ELECTED + "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;}", ",r,r", (barrier, count))


@jit
def fetch_bytes(target: gl.tensor, source: gl.tensor, count: gl.tensor, barrier: gl.tensor, policy: gl.tensor) -> None:
    COPY: gl.constexpr = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    execute(_ELECTED + COPY + " [$1], [$2], $3, [$4], $5;}", ",r,l,r,r,l", (target, source, count, barrier, policy))


@jit
def fetch_word(target: gl.tensor, source: gl.tensor, mask: gl.tensor) -> None:
    """Starts a lane's own copy, which `await_words` waits for."""
    TEXT: gl.constexpr = "{.reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.ca.shared.global [$1], [$2], 4;}"
    execute(TEXT, ",r,l,r", (target, source, mask.to(gl.int32)))


@jit
def await_words() -> None:
    execute("cp.async.wait_all;", "", ())


@jit
def tensor_map(PARAMETER: gl.constexpr) -> gl.tensor:
    """The address of a tensor map among the kernel's parameters, for which Gluon has no expression."""
    TEXT: gl.constexpr = f"mov.b64 $0, {PARAMETER}; cvta.param.u64 $0, $0; prefetch.tensormap [$0];"
    return gl.inline_asm_elementwise(TEXT, "=l", [], gl.int64, False, 1)


@jit
def fetch_box(target: gl.tensor, source_map: gl.tensor, at: gl.tuple, barrier: gl.tensor, BLOCKS: gl.constexpr) -> None:
    """Copies the box at (column, row) of a matrix into this block, or into each of the cluster's BLOCKS blocks."""
    COPY: gl.constexpr = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    OWN: gl.constexpr = COPY + " [$1], [$2, {$3, $4}], [$5];}"
    EACH: gl.constexpr = COPY + f".multicast::cluster [$1], [$2, {{$3, $4}}], [$5], {2**BLOCKS - 1};}}"
    execute(_ELECTED + (OWN if BLOCKS == 1 else EACH), ",r,l,r,r,r", (target, source_map) + at + (barrier,))


@jit
def send_box(target_map: gl.tensor, at: gl.tuple, source: gl.tensor) -> None:
    """Starts a copy to the box at (column, row) of a matrix. What lies outside the matrix is dropped."""
    TEXT: gl.constexpr = """cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$4];
        @p cp.async.bulk.commit_group;}"""
    execute(_ELECTED + TEXT, ",l,r,r,r", (target_map,) + at + (source,))


@jit
def await_boxes_sent() -> None:
    """Waits until the warp's `send_box` copies have read their shared memory."""
    execute("cp.async.bulk.wait_group.read 0;", "", ())
