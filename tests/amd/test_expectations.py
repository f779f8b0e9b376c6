"""explain(arch=...) needs no card, and what it expects of hipBLASLt is what the library does."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import unigemm
from unigemm import GemmSpec

ARCHITECTURES = ("gfx90a", "gfx942", "gfx950", "gfx1201", "sm_80", "sm_90", "sm_100")


def vendor_answer(explanation, backend):
    return next(answer for answer in explanation.answers if answer.backend == backend)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_an_aligned_dense_product_is_expected_to_run_natively(arch):
    explanation = unigemm.explain(GemmSpec(4096, 4096, 4096, a="bfloat16", bias="bfloat16"), arch=arch)
    vendor = "cublaslt" if arch.startswith("sm") else "hipblaslt"
    assert (explanation.chosen.backend, explanation.chosen.steps) == (vendor, ())
    assert explanation.expected
    assert "This is an expectation" in str(explanation)
    assert all(answer.estimate_us is None for answer in explanation.answers)


@pytest.mark.parametrize(
    ("arch", "text", "steps"),
    [
        ("gfx90a", "a=float8_e4m3fn", ["convert a to float16", "convert b to float16"]),
        ("gfx942", "a=float8_e4m3fnuz", []),
        ("gfx942", "a=float8_e4m3fn", ["convert a to float8_e4m3fnuz", "convert b to float8_e4m3fnuz"]),
        ("gfx942", "a=float8_e4m3fnuz b=int4", ["convert b to float8_e4m3fnuz"]),
        ("gfx950", "a=float8_e4m3fn", []),
        ("gfx950", "a=float8_e4m3fnuz", ["convert a to float16", "convert b to float16"]),
        ("gfx1201", "a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1]", ["finish d from float32 sums"]),
        ("sm_80", "a=float8_e4m3fn", ["convert a to float16", "convert b to float16"]),
        ("sm_90", "a=float8_e4m3fnuz", ["convert a to float16", "convert b to float16"]),
        ("sm_90", "a=float8_e4m3fn b=float8_e4m3fn:4096,1", ["copy b to aligned columns"]),
        ("sm_90", "a=float8_e4m3fn a_block=[1,-1] b_block=[-1,1]", []),
        ("sm_100", "a=float8_e4m3fn b=float8_e4m3fn:4096,1", []),
    ],
)
def test_expected_rewrites(arch, text, steps):
    explanation = unigemm.explain(GemmSpec.parse(f"m=4096 n=4096 k=4096 d=float16 {text}"), arch=arch)
    assert list(vendor_answer(explanation, "cublaslt" if arch.startswith("sm") else "hipblaslt").steps) == steps


@pytest.mark.parametrize("text", ["m=1 n=1200000000 k=4 a=float16", "m=2 n=600000000 k=4 a=float32"])
def test_a_line_of_more_than_2_gib_is_kept_from_hipblaslt(text):
    explanation = unigemm.explain(GemmSpec.parse(text), arch="gfx950")
    assert "2 GiB" in vendor_answer(explanation, "hipblaslt").refusal
    assert explanation.chosen.backend == "triton"


def test_a_problem_on_the_cpu_can_be_explained_for_a_card():
    ones = np.ones((64, 64), np.float32)
    assert unigemm.explain(unigemm.GemmProblem(ones, ones), arch="gfx950").device.startswith("gfx950")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"arch": "gfx9000"}, "arch is 'gfx9000'; use one of .*gfx942"), ({"arch": "sm_90", "device": "cpu"}, "only one")],
)
def test_bad_arch(options, message):
    with pytest.raises(unigemm.InvalidProblem, match=message):
        unigemm.explain(GemmSpec(1, 1, 1), **options)


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_the_command_needs_no_vendor_package(arch):
    hide = "import sys; sys.modules.update(dict.fromkeys(['rocm', 'cuda', 'nvmath', 'cupy', 'triton']))"
    command = [sys.executable, "-c", f"{hide}; from unigemm.cli import main; main()", "explain", "--arch", arch]
    explained = json.loads(subprocess.check_output([*command, "--json"]))
    assert explained["expected"]
    assert len([answer for answer in explained["backends"] if answer["kernel"]]) == 2


@pytest.mark.hipblaslt
@pytest.mark.simulator
def test_expectations_match_the_real_heuristic(card):
    types = [
        *((a, a, d) for a in ("float16", "bfloat16", "float32", "float64") for d in {a, "float32"}),
        ("int8", "int8", "int32"),
        *((*pair, d) for pair in itertools.product(card.hardware.fp8, repeat=2) for d in ("bfloat16", "float32")),
    ]
    extras = [
        {},
        {"batch": 3},
        {"bias": "float32"},
        {"activation": "silu"},
        {"a_scale": "float32"},
        {"a_block": (1, -1), "b_block": (-1, 1)},
    ]
    native = 0
    for (a, b, d), extra, b_strides in itertools.product(types, extras, ("1,64", "64,1")):
        spec = GemmSpec(64, 64, 64, a=a, b=f"{b}:{'4096,' * ('batch' in extra)}{b_strides}", d=d, **extra)
        real, expected = (unigemm.explain(spec, arch=arch) for arch in (None, card.hardware.arch))
        real, expected = (vendor_answer(explanation, "hipblaslt") for explanation in (real, expected))
        assert (real.steps, real.refusal is None) == (expected.steps, expected.refusal is None), spec
        native += not real.steps
    assert native > 30
