"""Logs and lists of shapes, and the commands that are written from them."""

import os
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import unigemm
from unigemm import GemmSpec
from unigemm.blas import blas_call, spec_of
from unigemm.conformance.catalogue import all_cases
from unigemm.workloads.gemm_config import read_gemm_config
from unigemm.workloads.sources import read_workload

COMMAND = (
    "hipblaslt-bench --api_method c -m 96 -n 7 -k 32 --lda 40 --ldb 32 --ldc 96 --ldd 96  --stride_a 0 --stride_b 0 "
    "--stride_c 0 --stride_d 0  --alpha 2.000000 --beta 0.000000 --transA T --transB N --batch_count 1  --a_type f16_r "
    "--b_type f16_r --c_type f16_r --d_type f16_r --bias_type f32_r --compute_type f32_r --solution_index -5 "
)
TRACE = (
    "[2026-05-01 10:00:00][cublasLt][1][Trace][cublasLtTSTMatmul] A=0X10 Adesc=[type=R_16BF rows=32 cols=96 ld=32] "
    "B=0X20 Bdesc=[type=R_16BF rows=32 cols=7 ld=32] C=0X30 Cdesc=[type=R_16BF rows=96 cols=7 ld=96] D=0X30 "
    "Ddesc=[type=R_16BF rows=96 cols=7 ld=96] computeDesc=[computeType=COMPUTE_32F transa=OP_T "
    "epilogue=EPILOGUE_GELU_BIAS biasPointer=0x40] algo=[algoId=6] beta=0 outOfPlace=0"
)
PROFILE = (
    "- { function: matmul, M: 96, N: 7, K: 32, transA: T, transB: N, a_type: f16_r, b_type: f16_r, call_count: 64 }"
)
TUNABLE = "Validator,PT_VERSION,2.9\nGemmTunableOp_BFloat16_TN,tn_96_7_32_ld_32_32_96,Gemm_Rocblas_-7,0.5\n"
CONFIG = "batch_size, seq_len, head_num, size_per_head dataType ### batchCount, n, m, k, algoId\n"
CONFIG += "1 7 2 16 1 ### 1 96 7 32 21 0 24 2 0 1 2560 0 0.25\n"
SHAPES = "m,n,k,count,dtype\n7,96,32,3,fp16\n"
BENCH_OUTPUT = "[0]:transA,transB,batch_count,m,n,k,a_type,b_type,d_type,us\n    T,N,1,96,7,32,f16_r,f16_r,f16_r,9.5\n"
TESTS = "Tests:\n- name: up\n  M: 96\n  N: 7\n  K: 32\n  transA: T\n"
SAMPLES = {
    "command": (COMMAND, "a=float16 b=float16:1,40 alpha=2", 1),
    "trace": (TRACE, "a=bfloat16 bias=bfloat16 activation=gelu_tanh", 1),
    "profile": (PROFILE, "a=float16", 64),
    "tunableop": (TUNABLE, "a=bfloat16", 1),
    "gemm_config": (CONFIG, "a=float16 b=float16:96,1", 1),
    "shapes": (SHAPES, "a=float16", 3),
    "deepbench": ("set,m,n,k,a_t,b_t\nx,96,7,32,false,true\n", "a=bfloat16:1,7 b=bfloat16:96,1", 1),
    "output": (BENCH_OUTPUT, "a=float16", 1),
    "yaml": (TESTS, "a=float16", 1),
}
SAVINGS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n\n" + text.replace("\n", "\n\n"),
    "capitals": str.upper,
    "comment": lambda text: f"# shapes of May, for m, n and k\n{text}\n# the end",
}


def counts(printed):
    specs = ({name: value for name, value in entry.items() if name not in ("count", "label")} for entry in printed.json)
    return {GemmSpec(**spec): entry["count"] for spec, entry in zip(specs, printed.json, strict=True)}


def layer(rest):
    return GemmSpec.parse(f"m=7 n=96 k=32 {rest}")


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_each_format_gives_the_row_major_problem(listing, kind, saving):
    text, rest, count = SAMPLES[kind]
    assert counts(listing(SAVINGS[saving](text))) == {layer(rest): count}


@pytest.mark.parametrize(
    "text",
    [
        "Shapes for May\n\nM;N;K;Calls;Type\n7;96;32;3;FP16\n;;;;\nTotal;;;3;\n",
        '"K"\t"N"\t"M (tokens)"\t"count"\t"dtype"\n"32"\t"96"\t"7.0"\t"3"\t"torch.float16"\n',
        "m, n, k, dtype,\n7, 96, 32, half,\nm, n, k, dtype,\nINFO ready\n7,96,32,half\n7,96,32,half\n",
        "name,m,n,k,count,dtype\nup,7E+00,9.6E+01,32,3,fp16\nTotal,7,96,32,3,\n",
        "m n k count dtype\n7   96  32 3 fp16\n",
        '[{"M": 7, "N": 96, "K": 32, "a": "float16", "count": 2}, "m=7 n=96 k=32 a=float16"]',
        "m=7 n=96 k=32 a=float16 count=3\n",
    ],
)
def test_lists_as_people_write_them(listing, text):
    assert counts(listing(text)) == {layer("a=float16"): 3}


def test_other_lines_are_counted_and_shown(listing):
    lines = ["INFO starting", TRACE, TRACE.replace("[Trace]", "[Api]"), f"(worker 3) {TRACE}", "\0\1", TRACE[:200]]
    printed = listing("\n".join(lines).encode() + b"\n\xff\xfe\n" + b"x" * 200_000)
    assert list(counts(printed).values()) == [2]
    assert "skipped 3 lines (lines 1, 5, 7): no product" in printed.err
    for remark in ("(line 3): not a Trace line", "(line 6): the trace line is cut short", "(line 8): over 65,536"):
        assert remark in printed.err
    assert "alpha is not in the log" in printed.err


def test_an_unknown_beta_is_marked_as_assumed(listing):
    assert "beta is '?'" in listing(TRACE.replace("beta=0", "beta=?")).err


def test_matrices_in_row_order_are_not_swapped(listing):
    line = "[Trace][cublasLtMatmul]" + "".join(
        f" {role}desc=[type=R_32F rows={rows} cols={cols} ld={cols} order=ORDER_ROW]"
        for role, rows, cols in (("A", 7, 32), ("B", 32, 96), ("C", 7, 96), ("D", 7, 96))
    )
    printed = listing(f"{line} computeDesc=[computeType=COMPUTE_32F_FAST_TF32] beta=1")
    assert counts(printed) == {layer("b=float32:96,1 c=float32 precision=fast"): 1}


@pytest.mark.parametrize(
    ("row", "rest"),
    [
        ("GemmAndBiasTunableOp_Half_TN,tn_96_7_32,Default,inf", "a=float16 bias=float16"),
        ("GemmStridedBatchedTunableOp_float_NN,nn_96_7_32_B_5_ld_96_32_96,Default", "batch=5 b=float32:3072,96,1"),
        ("GemmTunableOp_tf32_TN;tn_96_7_32;Default;0,25", "precision=fast"),
        (
            "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_BFloat16_TN,tn_96_7_32_ld_32_32_96_rw_1_bias_BFloat16",
            "a=float8_e5m2fnuz b=float8_e4m3fnuz d=bfloat16 bias=bfloat16 a_block=[1,-1] b_block=[-1,1]",
        ),
    ],
)
def test_tunableop_rows(listing, row, rest):
    assert counts(listing(row)) == {layer(rest): 1}


@pytest.mark.parametrize(("flag", "block"), [("", "[-1,-1]"), ("s", "[-1,-1]"), ("1", "[-1,-1]"), ("v", "[1,-1]")])
def test_every_spelling_of_a_scale_flag(listing, flag, block):
    printed = listing(
        f"./hipblaslt-bench --sizem=96 -n 7 \\\n -k 32 --scaleA {flag} --scaleB {flag} --transA T -r f8_r"
    )
    ((spec, _),) = counts(printed).items()
    assert (spec.m, spec.n, spec.a.dtype, spec.a_block) == (7, 96, "float8_e4m3fn", layer(f"a_block={block}").a_block)
    assert spec.b_scale


def test_gemm_config_gives_every_algorithm_and_refuses_a_damaged_row(tmp_path):
    path = tmp_path / "gemm_config.in"
    path.write_text(CONFIG + "1 7 2 16 1 ### 1 96 7 32 99 -1 -1 -1 -1 -1 -1 -1 0.1\n1 7 2 16 2 ### 4 8 8 8" + " 3" * 11)
    first, second, batched = read_gemm_config(path)
    assert (second.spec, second.algorithm.algo_id) == (first.spec, 99)
    assert (first.algorithm, first.time_ms) == ((21, 0, 24, 2, 0, 1, 2560, 0), 0.25)
    assert (batched.spec.batch, batched.spec.a.dtype, batched.more_columns) == (4, "bfloat16", (3, 3))
    path.write_text(CONFIG + "1 7 2 16 1 ## 1 96 7 32 99 -1 -1 -1 -1 -1 -1 -1 0.1\n")
    with pytest.raises(unigemm.InvalidProblem, match="line 3: it is no row"):
        read_gemm_config(path)


def test_yaml_lists_combine_and_aliases_come_from_included_files(listing):
    Path("common.yaml").write_text("Definitions:\n  - &wide\n    - {a_type: f32_r, b_type: f32_r, d_type: f32_r}\n")
    text = "---\ninclude: common.yaml\ninclude: gone.yaml\nTests:\n- function:\n    matmul: *wide\n  K: [8, 16]\n"
    text += "  matrix_size:\n    - {M: 1, N: 2}\n    - {M: 3, N: 4}\n  iters: [1, 2]\n...\n"
    printed = listing(text)
    found = {(spec.m, spec.n, spec.k, spec.a.dtype, count) for spec, count in counts(printed).items()}
    assert found == {(m, n, k, "float32", 1) for m, n in ((2, 1), (4, 3)) for k in (8, 16)}
    assert "'gone.yaml' is missing" in printed.err

    printed = listing(text.replace("*wide", "*lost"), "--dtype bf16")
    assert {spec.a.dtype for spec in counts(printed)} == {"bfloat16"}
    assert "*lost is not defined" in printed.err


def test_yaml_sequences(listing):
    text = "Layers:\n  - LayerType: FLUSH\n  - LayerType: GEMM\n    Size: [96, 7, 32, 1]\n    TransposeA: true\n"
    text += "".join(f"    DataType{role}: bf16_r\n" for role in "ABCD")
    assert counts(listing(text)) == {layer("a=bfloat16"): 1}


def _bomb(step):
    return "Tests:\n- a0: &a0 {M: [1, 2]}\n" + "".join(f"  a{i + 1}: &a{i + 1} {step(f'*a{i}')}\n" for i in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n1,2,3\n4,five,6\n", "line 3: n is 'five'"),
        ("m,n,k\n1,-2,3\n", "line 2: n is '-2'"),
        ("m;n;k\n1.000;2;3\n", "line 2: m is '1.000'"),
        ("m,n,k\n1.23E+04,2,3\n", "line 2: m is '1.23E+04'"),
        (COMMAND[:40], "(line 1): the logged command is cut short"),
        (COMMAND[:150], "(line 1): the logged command is cut short"),
        ("m,n,k\n1,4,096,3\n", "line 2: it has 4 cells"),
        ("m,n,k\n1,2\n", "line 2: k is empty"),
        ("m,n,k\n1,2,99999999999\n", "line 2: k is '99999999999'"),
        ("m,n,k,m\n1,2,3,4\n", "line 1: the header has two columns for m"),
        ("m,n,k,dtype\n1,2,3,fp12\n", "line 2: dtype is 'fp12'"),
        ("hipblaslt-bench -m 64 --lda 8", "(line 1): a matrix of 64 rows has a leading dimension of only 8"),
        ("", "holds no product"),
        (SHAPES.encode("utf-16"), "UTF-8"),
        ('[{"m": 1, "n": 2,\n "k": 3,}]', "line 2 is not valid JSON"),
        ('[{"m": 1, "n": 2, "k": 1e40}]', "entry 1: k is 1e+40"),
        ('[{"m": 1, "n": 2, "k": 3, "batch": [1000000, 1000000]}]', "entry 1: batch is"),
        ('\n[\n{"m": 1, "n": 2,\n"k": 3, "label": "], ["} ,\n\n  {"m": 1, "n": 2}\n]', "line 6, entry 2: k is None"),
        ("---\nTests:\n- {M: 1, N: 2, K: 3}\n\n- M: 1\n  N: two\n  K: 3\n", "line 5, entry 2: "),
        ('[{"m": 1, "n": 2, "k": 3, "colour": 4}]', "colour"),
        ("[" * 100_000, "nests too deeply"),
        ("Tests:\n- M: [1\n  N: 2\n", "line 3 of source is not valid YAML"),
        ("Tests:\n- M: " + "[" * 5000, "nests too deeply"),
        ("Tests:\n- M: !!python/object/apply:os.getcwd []\n", "line 2 of source is not valid YAML"),
        ("Tests:\n- " + "  ".join(f"{size}: {list(range(1, 999))}\n" for size in "MNK"), "more than 200,000"),
        (_bomb(lambda alias: f"[{alias}, {alias}]"), "nests too deeply"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_names_the_cause(listing, content, message):
    assert message in listing(content, status=2).err


def test_merges_of_merges_are_refused(listing):
    refusal = listing(_bomb(lambda alias: f"{{<<: [{alias}, {alias}]}}"), status=2).err
    assert "over 1000 keys" in refusal or "more than 200,000" in refusal  # as PyYAML keeps or drops repeated keys


def test_a_long_log_takes_no_more_memory_than_a_short_one(tmp_path):
    def peak_bytes(lines):
        path = tmp_path / "long.log"
        path.write_text("".join(f"step {i}\n{TRACE.replace('0x40', hex(16 + i))}\n" for i in range(lines)))
        tracemalloc.start()
        (entry,) = read_workload(path).ranked()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert entry.count == lines
        return peak

    assert peak_bytes(10_000) < peak_bytes(100) + 100_000


def test_ranking(cli):
    Path("shapes.csv").write_text("m,n,k,count\n1,8,8,50\n100,8,8,1\n10,8,8,20\n")
    orders = {"": [10, 100, 1], "--sort calls": [1, 10, 100], "--top 1": [10]}
    assert {flags: [x["m"] for x in cli(f"workload shapes.csv --json {flags}").json] for flags in orders} == orders
    assert "distinct problems: 3; calls: 71" in cli("workload shapes.csv").out


def test_the_way_back_from_a_blas_call_gives_the_same_call():
    calls = [blas_call(case.spec) for case in all_cases().values() if case.spec.d.size]
    row_major = [call for call in calls if not isinstance(call, unigemm.Refusal) and call.a.slot > call.b.slot]
    aligned = [call for call in row_major if all(x.alignment == 16 for x in (call.a, call.b, call.c, call.d) if x)]
    assert len(aligned) > 100

    def essence(call):
        matrices = [x and x._replace(batch_stride=x.batch_stride * (call.batch > 1)) for x in call[1:5]]
        return matrices, call.alpha, call.beta, call.activation, call.bias and call.bias.dtype

    for call in aligned:
        assert essence(blas_call(spec_of(call))) == essence(call)


def test_exported_commands_read_back_as_the_same_workload(cli, listing):
    rests = "a=bfloat16 bias=float32 activation=silu", "batch=3 b=float32:0,96,1 c=float32 beta=-1 precision=fast"
    rests += "a=int8", "a=float8_e4m3fnuz a_block=[1,-1] b_block=[-1,1] d=float16", "a=float16 b=int4"
    given = listing([layer(rest).to_dict() | {"count": 5, "label": "$(reboot)\n"} for rest in rests])
    commands = cli("workload source --hipblaslt-bench --sort source").out
    lines = commands.splitlines()
    assert shlex.split(lines[0])[:11] == shlex.split("hipblaslt-bench -m 96 -n 7 -k 32 --transA T --transB N")
    assert ["--any_stride" in line for line in lines] == [False, True, False, False, False]
    assert lines[-1].startswith("# no command") and "reboot" not in commands
    assert counts(listing(commands)) == dict(list(counts(given).items())[:-1])


def test_porting_verdicts(cli, listing):
    specs = ["m=512 n=512 k=512 a=bfloat16", "m=512 n=512 k=512 a=float8_e4m3fn d=bfloat16"]
    plain, fp8 = (entry["porting"] for entry in listing(specs, "--arch gfx942").json)
    assert (plain["verdict"], plain["backend"]) == ("native", "hipblaslt")
    assert "float8_e4m3fn" in fp8["refusals"]["hipblaslt"]
    assert "no card" in cli("workload source --arch sm_90").out
    assert "gfx942" in cli("workload source --arch voodoo", 2).err


def test_record_counts_each_call_once(tmp_path):
    a, b = np.ones((3, 5), np.float32), np.zeros((5, 11), np.float32)  # zeros send the first check to a probe
    weights = unigemm.quantize(b, "int4")
    with unigemm.record() as outer:
        plan = unigemm.plan(unigemm.GemmProblem(a, b))
        for _ in range(3):
            plan()
        with unigemm.record() as inner:
            unigemm.matmul(a, b, verify=True)
            plan(a=a[:2])
            unigemm.matmul(a, weights)
    plan()
    assert [(x.spec.m, x.spec.b.dtype, x.count) for x in outer.ranked("source")] == [
        (3, "float32", 4),
        (2, "float32", 1),
        (3, "int4", 1),
    ]
    assert [entry.count for entry in inner.ranked()] == [1, 1, 1]
    outer.save(tmp_path / "recorded.json")
    assert read_workload(tmp_path / "recorded.json").entries == outer.entries


@pytest.mark.parametrize("tail", ["| tail -n 1", "; sort -k 2", "&& head -n 3 log", "2>&1 | grep -m 1 us", "> out"])
def test_the_rest_of_a_shell_line_is_not_the_commands(listing, tail):
    text = f"hipblaslt-bench -m 96 -n 7 -k 32 --transA T --bias_vector {tail}  # 5 calls"
    assert counts(listing(text)) == {layer("a=float16 bias=float16"): 5}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("hipblaslt-bench - the results of May", "the command names no product"),
        ("hipblaslt-bench -m96 -n7 -k32", "a size is joined to its flag"),
        ("hipblaslt-bench -m 1 && hipblaslt-bench -n 2", "it holds several commands"),
        (TRACE[:200] + TRACE, "several calls are mixed"),
    ],
    ids=lambda value: value[:30],
)
def test_a_line_that_is_not_one_call_is_skipped(listing, line, reason):
    printed = listing(f"{PROFILE}\n{line}\n")
    assert counts(printed) == {layer("a=float16"): 64}
    assert f"(line 2): {reason}" in printed.err


def test_damaged_output_is_not_filled_in_with_defaults(listing):
    cut = BENCH_OUTPUT[: BENCH_OUTPUT.rindex("2,f16")]
    assert "line 2: it has 6 cells, but the header has 10" in listing(cut, status=2).err
    stamped = "".join(f"12:00:01 {line}" for line in BENCH_OUTPUT.splitlines(keepends=True))
    assert "line 2: transA is" in listing(stamped, status=2).err


@pytest.mark.parametrize("column", ["a_type", "precision", "dtype"])
def test_one_type_in_a_column_major_table_serves_every_matrix(listing, column):
    assert counts(listing(f"transA,transB,m,n,k,{column}\nT,N,96,7,32,f16_r\n")) == {layer("a=float16"): 1}


@pytest.mark.parametrize("text", ["m,n,k\n7,96,32\n", "transA,transB,m,n,k\nT,N,96,7,32\n", TESTS])
def test_a_dtype_means_the_same_for_every_list(listing, text):
    scaled = layer("a=float8_e4m3fn a_scale=float32 b_scale=float32 d=bfloat16")
    assert counts(listing(text, "--dtype fp8")) == {scaled: 1}
    assert counts(listing(text, "--dtype int8")) == {layer("a=int8 d=int32"): 1}


def test_flags_that_a_source_has_no_use_for_are_not_passed_over(cli, listing):
    for text in (TRACE, '[{"m": 7, "n": 96, "k": 32}]'):
        for flags in ("--tp 8", "--tokens 4"):
            assert "leave out --tokens and --tp" in listing(text, flags, status=2).err
        assert "--dtype is not used" in listing(text, "--dtype fp8").err
    assert "--dtype is not used" not in listing("m,n,k\n1,2,3\n", "--dtype w4a8").err
    assert "--tp splits a model" in cli("workload square --tp 8", 2).err
    assert "no w4a16 form" in listing(TESTS, "--dtype w4a16", status=2).err


@pytest.mark.parametrize("title", ["Layers:", "tests:", "layers: [0, 1, 2]", "Layers:\n- the first two"])
def test_a_title_does_not_make_a_file_yaml(listing, title):
    assert counts(listing(f"{title}\n{SHAPES}")) == {layer("a=float16"): 3}


def test_yaml_in_a_pipe_is_refused_and_not_half_read(cli):
    reader, writer = os.pipe()
    os.write(writer, TESTS.encode())
    os.close(writer)
    with os.fdopen(reader):
        assert "YAML cannot be read from a pipe" in cli(f"workload /dev/fd/{reader}", 2).err
