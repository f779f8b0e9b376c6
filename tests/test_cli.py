"""The command line."""

import json
import sys

import numpy as np
import pytest
import safetensors.numpy
from test_dispatch import plugin

from unigemm import GemmSpec
from unigemm.cli import main
from unigemm.cli.files import read_array
from unigemm.cli.flags import ProblemFlags

RNG = np.random.default_rng(0)
A, B = (RNG.integers(-7, 8, shape).astype(np.float32) for shape in ((5, 64), (64, 3)))


@pytest.fixture
def unigemm(monkeypatch, capsys, tmp_path):
    """Runs a command line in a folder that holds a.npy and b.npy, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["unigemm", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed.err if status == 2 else printed.out

    return command


def test_the_default_problem_is_composable_kernels():
    want = GemmSpec(3840, 4096, 4096, a="float8_e4m3fn", b="int4", out_dtype="float16", alpha=1 / 16)
    assert ProblemFlags().to_spec() == want


def test_run_prints_what_ran(unigemm):
    printed = unigemm("run -m 16 -n 64 -k 128")
    assert [line.split()[0] for line in printed.splitlines() if not line.startswith("rewrite")] == [
        *("problem", "device", "backend", "kernel", "time", "speed", "check")
    ]
    assert "TFLOP/s" in printed
    assert "passed: 1,024 elements, relative error" in printed


@pytest.mark.parametrize(
    ("flags", "spec"),
    [
        ("--dtype int8 --batch 2", {"batch": 2, "a": "int8", "b": "int8", "d": "int32"}),
        ("--dtype int8 --beta 1", {"c": "int32", "d": "int32"}),
        ("--dtype bfloat16 --a-strides 1,8 --b-strides 7,1", {"a": "bfloat16:1,8", "b": "bfloat16:7,1"}),
        ("--b-dtype uint4 --b-block 32,1 --init exact", {"a": "float8_e4m3fn", "b_block": [32, 1]}),
        ("--beta 2 --bias --activation relu --verify sample", {"c": "float16", "bias": "float16", "beta": 2}),
        ("--dtype float32 --out-strides 1,4 --tolerances ck", {"d": "float32:1,4"}),
        ("--dtype float32 --out-dtype int8 --tolerances ck", {"d": "int8"}),
        ("--batch 0 --verify sample", {"batch": 0}),
    ],
)
def test_flags_set_the_problem(unigemm, flags, spec):
    report = json.loads(unigemm(f"run -m 4 -n 6 -k 64 --json {flags}"))
    assert report["spec"].items() >= spec.items()
    assert report["verdict"] == "passed"
    assert report["tflops"] == pytest.approx(GemmSpec.from_dict(report["spec"]).flops / report["time_us"] / 1e6)


def test_a_wrong_result_exits_with_1_and_is_not_saved(unigemm, install, tmp_path):
    install(plugin(lambda a, b, c: a @ b + (np.arange(len(a)) == 5)[:, None]), "outside")
    assert "failed: 50 of 5,000" in unigemm("run -m 100 -n 50 -k 4 --dtype float32 --device cpu -o d.npy", 1)
    assert not (tmp_path / "d.npy").exists()


def test_files_in_and_out(unigemm):
    np.save("swapped.npy", np.asfortranarray(A.astype(">f4")))
    np.save("raw.npy", A.astype("bfloat16"))
    np.save("codes.npy", B.astype(np.int64))
    tensors = {"x": A.astype("float8_e4m3fn"), "w": B.T.astype("bfloat16").copy(), "s": np.ones((3, 1), np.float32)}
    safetensors.numpy.save_file(tensors, "both.SafeTensors")
    for operands in (
        "--a a.npy --b b.npy",
        "--a swapped.npy --b b.npy --dtype float16",
        "--a raw.npy --a-dtype bfloat16 --b codes.npy --b-dtype int4",
        "--a both.SafeTensors:x --b both.SafeTensors:w --transpose-b",
        "--a a.npy --b both.SafeTensors:w --b-scale both.SafeTensors:s --transpose-b --b-dtype int4",
    ):
        unigemm(f"run {operands} --out-dtype float32 -o d.npy")
        np.testing.assert_array_equal(np.load("d.npy"), A @ B)
    for dtype in ("bfloat16", "float8_e5m2"):
        unigemm(f"run --a a.npy --b b.npy --out-dtype {dtype} -o d.safetensors")
        np.testing.assert_array_equal(read_array("d", "d.safetensors"), (A @ B).astype(dtype))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--a a.npy", "--b is missing"),
        ("--a a.npy --b a.npy", "has k=64"),
        ("--a a.npy --b b.npy -m 3", "--m cannot go with"),
        ("--a absent.npy --b b.npy", "--a cannot be read from absent.npy"),
        ("--a cut.npy --b b.npy", "--a cannot be read from cut.npy"),
        ("--a objects.npy --b b.npy", "allow_pickle"),
        ("--a raw.npy --b b.npy", "name it with --a-dtype"),
        ("--a raw.npy --a-dtype float16 --b b.npy", "name it with --a-dtype"),
        ("--a big.npy --a-dtype float16 --b b.npy", "beyond the range of float16"),
        ("--a two.safetensors --b b.npy", "one of its 2 tensors (x, y)"),
        ("--a a.csv --b b.npy", "name a .npy or .safetensors file"),
        ("--a a.npy --b b.npy -o a.npy", "holds an input"),
        ("--a a.npy --b b.npy -o absent/d.npy", "cannot be written"),
        ("--a a.npy --b b.npy --out-dtype bfloat16 -o d.npy", ".npy cannot record bfloat16"),
        ("--dtype float128", "float128"),
        ("-m -1", "m is -1"),
        ("-m 9999999 -n 9999999", "GiB"),
        ("--b-block 128", "rows,cols"),
        ("--a-strides 1", "one for each axis"),
        ("--init sparse", "init is 'sparse'"),
        ("--device tpu", "there is no device tpu"),
        ("--spec m=1 -k 2", "--spec is given with --k"),
    ],
)
def test_bad_command_line(unigemm, tmp_path, flags, message):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-4])
    np.save("big.npy", A * 1e6)
    np.save("objects.npy", np.array([{}]))
    np.save("raw.npy", A.astype("bfloat16"))
    safetensors.numpy.save_file({"x": A, "y": A}, "two.safetensors")
    assert message in unigemm(f"run {flags}", 2)
    np.testing.assert_array_equal(np.load("a.npy"), A)


def test_explain_gives_each_backends_answer(unigemm):
    assert "cublaslt: refuses: it runs only on NVIDIA GPUs" in unigemm("explain --device cpu")
    report = json.loads(unigemm("explain --device cpu --json"))
    assert (report["chosen"], report["backends"][0]["steps"]) == ("reference", [])


def test_info_gives_a_reason_for_all_that_is_missing(unigemm):
    survey = json.loads(unigemm("info --json"))
    backends = {entry["name"]: entry for entry in survey["backends"]}
    assert backends.keys() >= {"reference", "cublaslt", "triton"}
    assert backends["reference"]["available"]
    assert all(entry["available"] or entry["reason"] for entry in [*backends.values(), *survey["missing_devices"]])
    assert all("install" in entry["remedy"] for entry in backends.values() if not entry["versions"])
    assert "reference" in unigemm("info")
