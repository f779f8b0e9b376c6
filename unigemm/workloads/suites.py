"""Built-in workloads, for comparing cards without a model at hand."""

from collections.abc import Iterator, Sequence

from unigemm.errors import InvalidProblem
from unigemm.workloads.model_types import ModelTypes
from unigemm.workloads.models import model_problems
from unigemm.workloads.recipes import DEFAULT_DTYPE, linear, named_recipe
from unigemm.workloads.workload import Found

DEFAULT_TOKENS = (1, 16, 256, 4096)
_SWEEP = tuple(2**power for power in range(13))
_CONFIG_KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_MODELS = {"llama-8b": (4096, 14336, 32, 32, 8), "llama-70b": (8192, 28672, 80, 64, 8)}
_LLAMA_3 = {"vocab_size": 128256, "dtype": "bfloat16"}
SUITES = ("smoke", "square", "sweep", *_MODELS)


def suite(name: str, tokens: Sequence[int], ranks: int, dtype: str | None) -> Iterator[Found]:
    """The problems of one of SUITES."""
    if name in _MODELS:
        config = dict(zip(_CONFIG_KEYS, _MODELS[name], strict=True)) | _LLAMA_3
        return model_problems(config, ModelTypes(config, None, dtype), tokens or DEFAULT_TOKENS, ranks)
    if ranks != 1:
        raise InvalidProblem(f"--tp splits a model, which {name} is not; leave it out")
    shapes = {
        "smoke": [(m, 256, 256) for m in tokens or (1, 16, 128)],
        "square": [(size, size, size) for size in tokens or (256, 512, 1024, 2048, 4096, 8192)],
        "sweep": [(m, 4096, 4096) for m in tokens or _SWEEP],
    }
    return (Found(linear(*shape, named_recipe(dtype or DEFAULT_DTYPE))) for shape in shapes[name])
