"""For each `quant_method`, the recipe that its config gives to a layer."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from unigemm.checkpoints.recipes import Recipe
from unigemm.checkpoints.settings import Settings
from unigemm.errors import InvalidProblem, Unsupported
from unigemm.layout import WHOLE, Block
from unigemm.tensor_files import Tensor

_BY_COLUMN: Block = (-1, 1)


class Layer(NamedTuple):
    """A module's tensors, under the last parts of their names."""

    name: str
    tensors: Mapping[str, Tensor]

    def part(self, name: str, *, required: bool = False) -> str | None:
        """`name`, if the layer has such a tensor or must have one."""
        return name if required or name in self.tensors else None


def _gptq(settings: Settings, layer: Layer) -> Recipe:
    dynamic = settings.section("dynamic")
    # The first pattern that matches decides. One with "-:" marks layers that are not quantized.
    for pattern in dynamic.values:
        if not pattern.startswith("-:") and dynamic.matches(pattern.removeprefix("+:"), layer.name):
            settings = settings._replace(values=settings.values | dynamic.section(pattern).values)
            break
    settings.choice("bits", [4])
    settings.choice("is_marlin_format", [False], False)
    versions = "gptq", "gptq_v2"
    version = settings.choice("format", versions, settings.choice("checkpoint_format", versions, "gptq"))
    settings.choice("checkpoint_format", [version], version)
    g_idx = layer.part("g_idx", required=settings.get("desc_act", bool, False))
    symmetric = settings.get("sym", bool, False)
    return Recipe(version, "qweight", "scales", settings.group_block(), "qzeros", g_idx, symmetric=symmetric)


def _awq(settings: Settings, layer: Layer) -> Recipe:
    settings.choice("bits", [4])
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.get("backend", str, "").lower() == "llm-awq":
        raise Unsupported(f"backend is llm-awq in {settings.origin}, but unigemm reads only AutoAWQ's gemm packing")
    return Recipe("awq", "qweight", "scales", settings.group_block(), "qzeros")


def _fp8(settings: Settings, layer: Layer) -> Recipe:
    # Despite its name, weight_scale_inv multiplies.
    scale = layer.part("weight_scale") or "weight_scale_inv"
    block = settings.tile_block("weight_block_size") if settings.values.get("weight_block_size") else WHOLE
    return Recipe("fp8", "weight", scale, block, exponents=settings.get("scale_fmt", str, "") == "ue8m0")


def _config_group(settings: Settings, layer: Layer) -> Settings:
    """The group that names the layer, or else matches its name, or else names a class of module."""
    section = settings.section("config_groups")
    groups = [group for group in map(section.section, section.values) if group.section("weights").values]
    if len(groups) == 1:
        return groups[0]
    tests: list[Callable[[str], bool]] = [
        lambda target: target == layer.name,
        lambda target: target.startswith("re:") and section.matches(target.removeprefix("re:"), layer.name),
        lambda target: target == "Linear",
    ]
    targets = sorted((str(target), i) for i, group in enumerate(groups) for target in group.get("targets", list))
    for test in tests:
        for target, i in targets:
            if test(target):
                return groups[i]
    raise InvalidProblem(f"it is quantized, but is no target in {section.origin}; add it to its group")


def _compressed_tensors(settings: Settings, layer: Layer) -> Recipe:
    settings.require_empty("transform_config")
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    group = _config_group(settings, layer)
    weights = group.section("weights")
    unpacked = "naive-quantized", "int-quantized", "float-quantized", "mxfp8-quantized"
    known = "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", *unpacked
    format = (group if group.values.get("format") else settings).choice("format", known)
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"])
    if strategy == "block":
        block = weights.tile_block("block_structure")
    else:
        block = {"tensor": WHOLE, "channel": _BY_COLUMN}.get(strategy) or weights.group_block()
    symmetric = weights.get("symmetric", bool, True)
    zero = layer.part("weight_zero_point", required=not symmetric)
    recipe = Recipe(format, "weight_packed", "weight_scale", block, zero, symmetric=symmetric)
    if format in unpacked:
        integer = weights.choice("type", ["int", "float"], "int") == "int"
        bits = weights.choice("num_bits", [4, 8] if integer else [8])
        kind = f"int{bits}" if integer else "fp8"
        return recipe._replace(format=kind, values="weight", exponents=format == "mxfp8-quantized")
    weights.choice("num_bits", [4])
    weights.choice("type", ["int" if format == "pack-quantized" else "float"], "int")
    if format == "pack-quantized":
        g_idx = layer.part("weight_g_idx", required=weights.values.get("actorder") in ("group", "dynamic", True))
        return recipe._replace(format="compressed_tensors", g_idx=g_idx, shape="weight_shape")
    if format == "nvfp4-pack-quantized":
        return recipe._replace(format="nvfp4", global_scale="weight_global_scale", divides=True)
    return recipe._replace(format="mxfp4")


def _quark_stages(settings: Settings, layer: Layer) -> list[Settings]:
    """The quantizations that the layer's weights went through in turn."""
    settings.require_empty("layer_type_quant_config")
    named = settings.section("layer_quant_config")
    patterns = [pattern for pattern in (layer.name, *named.values) if pattern in named.values]
    pattern = next((pattern for pattern in patterns if fnmatchcase(layer.name, pattern)), None)
    scheme = settings.section("global_quant_config") if pattern is None else named.section(pattern)
    stages = scheme.values.get("weight")
    stages = stages if isinstance(stages, list) else [stages]
    if len(stages) not in (1, 2):
        raise Unsupported(f"weight has {len(stages)} stages in {scheme.origin}, but unigemm reads only 1 or 2")
    return [scheme._replace(values={"weight": stage}).section("weight") for stage in stages]


def _quark(settings: Settings, layer: Layer) -> Recipe:
    export = settings.section("export")
    export.choice("weight_format", ["real_quantized"], "real_quantized")
    *earlier, last = _quark_stages(settings, layer)
    for stage in earlier:
        stage.choice("dtype", ["fp8_e4m3"])
        stage.choice("qscheme", ["per_tensor"])
    dtype = last.choice("dtype", ["int4"] if earlier else ["int4", "uint4", "fp4", "fp8_e4m3", "fp8_e5m2"])
    schemes = {"int4": ["per_channel", "per_group"], "uint4": ["per_group"], "fp4": ["per_group"]}
    scheme = last.choice("qscheme", schemes.get(dtype, ["per_tensor", "per_channel"]))
    if scheme != "per_tensor":
        last.choice("ch_axis", [0] if scheme == "per_channel" else [-1, 1])
    block = {"per_tensor": WHOLE, "per_channel": _BY_COLUMN}.get(scheme) or last.group_block()
    if dtype == "fp4":
        last.choice("scale_format", ["e8m0"])
    if not dtype.endswith("int4"):
        return Recipe("mxfp4" if dtype == "fp4" else "fp8", "weight", "weight_scale", block)
    suffix = "_2" if earlier else ""
    return Recipe(
        "quark" if dtype == "int4" else "awq",
        "weight",
        f"weight_scale{suffix}",
        block,
        zero=layer.part(
            f"weight_zero_point{suffix}", required=dtype == "uint4" or not last.get("symmetric", bool, True)
        ),
        global_scale="weight_scale" if earlier else None,
        order="linear" if export.choice("pack_method", ["reorder", "order"], "reorder") == "order" else None,
    )


def _modelopt(settings: Settings, layer: Layer) -> Recipe:
    own = settings.section("quantized_layers").section(layer.name)
    if (own if own.values else settings).choice("quant_algo", ["nvfp4", "w4a16_nvfp4", "fp8"]) == "fp8":
        return Recipe("fp8", "weight", "weight_scale", WHOLE)
    return Recipe("nvfp4", "weight", "weight_scale", global_scale="weight_scale_2")


def _mxfp4(settings: Settings, layer: Layer) -> Recipe:
    return Recipe("mxfp4", "blocks", "scales", stacked=True)


METHODS: dict[str, Callable[[Settings, Layer], Recipe]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
