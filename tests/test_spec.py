"""GemmSpec: its forms, and the problems made from it."""

import numpy as np
import pytest
from random_specs import random_spec

from unigemm import GemmProblem, GemmSpec, InvalidProblem
from unigemm.dtypes import FOUR_BIT


@pytest.mark.parametrize("seed", range(100))
def test_text_json_and_data_give_the_spec_back(seed):
    spec = random_spec(seed)
    assert GemmSpec.parse(str(spec)) == GemmSpec.parse(spec.to_json()) == spec
    assert len({spec, GemmSpec.parse(str(spec))}) == 1
    if spec.b.dtype not in FOUR_BIT and all(array.size for array in spec.arrays.values()):
        assert spec.random(seed=seed).spec == spec


def test_text_form():
    problem = GemmProblem(np.ones((3, 4, 8), np.float16)[..., :6], np.ones((6, 5), np.float16), alpha=2)
    assert str(problem.spec) == "m=4 n=5 k=6 batch=3 a=float16:32,8,1 b=float16:0,5,1 d=float16 alpha=2.0"
    assert (problem.spec.batch, problem.spec.flops, problem.spec.out_dtype) == (3, 720, "float16")


def test_a_seed_fixes_the_data():
    spec = GemmSpec(m=16, n=32, k=128, a="float8_e4m3fn", b="int4")
    first, again, other = (spec.random("cpu", seed).b.dequantize() for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()
    assert set(first.ravel()) == set(range(-8, 8))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "m=1 n=1",
        "m=-1 n=1 k=1",
        "m=1 n=1 k=1 a=int4",
        "m=2 n=2 k=2 a=float16:1",
        "m=1 n=1 k=1 z=1",
        "m=1 n=1 k=1 d=float32 out_dtype=float16",
        "m=1 n=2 k=1 batch=2 bias=float32:2,0,1",
        "m=1 n=1 k=1 out_scale=float32 out_factor=2",
        None,
        "1x2x3",
        "{",
        "[]",
    ],
)
def test_bad_text(text):
    with pytest.raises(InvalidProblem):
        GemmSpec.parse(text)
