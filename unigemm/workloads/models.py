"""The linear layers of a transformer, from its Hugging Face config.json."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from unigemm.errors import InvalidProblem
from unigemm.layout import ceil_div
from unigemm.workloads.model_types import ModelTypes
from unigemm.workloads.recipes import linear
from unigemm.workloads.text import shown, whole
from unigemm.workloads.workload import Found

_MOST_LAYERS = 1000
_SYNONYMS = {
    "hidden_size": ("n_embd", "dim"),
    "intermediate_size": ("n_inner", "ffn_dim", "hidden_dim"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_hidden_layers": ("n_layer", "n_layers"),
    "num_key_value_heads": ("n_kv_heads",),
    "n_routed_experts": ("num_local_experts", "num_experts"),
    "n_shared_experts": ("num_shared_experts",),
    "num_experts_per_tok": ("experts_per_token",),
}
_EXPERT_COUNT = re.compile(r"(^|_)(n|num)_\w*experts?$")
_HYBRID = re.compile(
    "^(mamba_|ssm_|attn_layer_|full_att(ention_interval|n_idxs)|linear_attn|hybrid_|layers_block_type)"
)
# A config does not say whether its MLP has a gate. These families have none.
_UNGATED = {"bert", "distilbert", "roberta", "gpt2", "gptj", "gpt_neox", "opt", "phi", "starcoder2", "nemotron"}
_UNGATED |= {"xlm-roberta", "gpt_bigcode"}
_ALL_BIASED = _UNGATED - {"gptj", "nemotron"} | {"gpt_oss"}
_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention", "attention")


class Layer(NamedTuple):
    """A weight of [n, k], as one GPU holds it."""

    label: str
    module: str  # its name in a checkpoint, within its block
    n: int
    k: int
    bias: bool = False
    quantizable: bool = True
    routed: bool = False  # whether each expert has one


class Model:
    """The shapes of a model, split among `ranks` GPUs."""

    def __init__(self, config: dict[str, Any], ranks: int) -> None:
        self.config, self.ranks = config, ranks
        self.family = str(config.get("model_type"))
        self.hidden, self.heads = self.size("hidden_size"), self.size("num_attention_heads")
        self.blocks = whole("num_hidden_layers", self.size("num_hidden_layers"), 1, _MOST_LAYERS)
        self.experts = self.size("n_routed_experts", 0)
        for name, value in config.items() if not self.experts else ():
            if _EXPERT_COUNT.search(name[:100]) and value not in (None, 0, 1):  # or it would pass for a dense model
                raise InvalidProblem(f"it has experts, but {shown(name)} is not read; add n_routed_experts")
        for name, value in config.items() if not isinstance(config.get("layer_types"), list) else ():
            if _HYBRID.match(name) and value:  # or every block would pass for attention
                advice = 'add layer_types, a list with "attention" for each block that has it'
                raise InvalidProblem(f"it is a hybrid model, but {shown(name)} is not read; {advice}")

    def size(self, name: str, default: int | None = None) -> int:
        for key in (name, *_SYNONYMS.get(name, ())):
            if self.config.get(key) is not None:
                return whole(key, self.config[key], least=0 if default == 0 else 1)
        if default is None:
            raise InvalidProblem(f"it has no {name}; name the config.json of a transformer, or a list of specs")
        return default

    def _share(self, name: str, size: int) -> int:
        if size % self.ranks:
            raise InvalidProblem(f"{name} is {size}, which --tp {self.ranks} does not divide")
        return size // self.ranks

    def _attention(self) -> Iterator[Layer]:
        heads = self._share("num_attention_heads", self.heads)
        width = self.size("head_dim", self.hidden // self.heads)
        shared = 1 if self.config.get("multi_query") else self.size("num_key_value_heads", self.heads)
        # With more GPUs than key heads, each GPU keeps a copy of one.
        key_heads = 1 if self.ranks % shared == 0 else self._share("num_key_value_heads", shared)
        bias = bool(self.config.get("attention_bias", self.family in _ALL_BIASED))
        qkv_bias = bias or self.family.startswith("qwen2")
        yield Layer("qkv", "self_attn.q_proj", (heads + 2 * key_heads) * width, self.hidden, qkv_bias)
        yield Layer("o", "self_attn.o_proj", self.hidden, heads * width, bias)

    def _latent_attention(self) -> Iterator[Layer]:
        heads, hidden = self._share("num_attention_heads", self.heads), self.hidden
        q_rank, kv_rank = self.size("q_lora_rank", 0), self.size("kv_lora_rank")
        plain, rotary, value = map(self.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        if q_rank:
            yield Layer("q_a", "self_attn.q_a_proj", q_rank, hidden)
            yield Layer("q_b", "self_attn.q_b_proj", heads * (plain + rotary), q_rank)
        else:
            yield Layer("q", "self_attn.q_proj", heads * (plain + rotary), hidden)
        yield Layer("kv_a", "self_attn.kv_a_proj_with_mqa", kv_rank + rotary, hidden)
        yield Layer("kv_b", "self_attn.kv_b_proj", heads * (plain + value), kv_rank)
        yield Layer("o", "self_attn.o_proj", hidden, heads * value)
        if index_heads := self.size("index_n_heads", 0):
            width = self.size("index_head_dim")
            yield Layer("indexer q", "self_attn.indexer.wq_b", index_heads * width, q_rank or hidden)
            yield Layer("indexer k", "self_attn.indexer.wk", width, hidden)
            yield Layer("indexer weights", "self_attn.indexer.weights_proj", index_heads, hidden, quantizable=False)

    def _mlp(self, kind: str, module: str, width: int, routed: bool = False) -> Iterator[Layer]:
        part = self._share(f"the width of the {kind or 'dense '}MLP", width)
        bias = bool(self.config.get("mlp_bias", self.family in _ALL_BIASED))
        up, n = ("up", part) if self.family in _UNGATED else ("gate_up", 2 * part)
        yield Layer(kind + up, f"{module}.up_proj", n, self.hidden, bias, routed=routed)
        yield Layer(kind + "down", f"{module}.down_proj", self.hidden, part, bias, routed=routed)

    def _has_experts(self, block: int) -> bool:
        listed = self.config.get("mlp_only_layers")
        dense = block < self.size("first_k_dense_replace", 0) or (isinstance(listed, list) and block in listed)
        step = self.size("decoder_sparse_step", self.size("interleave_moe_layer_step", 1))
        pattern = self.config.get("moe_layer_freq")
        due = (
            any(pattern[block : block + 1]) if isinstance(pattern, list) else not block % self.size("moe_layer_freq", 1)
        )
        return self.experts > 1 and not dense and due and (block + 1) % step == 0

    def _feed_forward(self, block: int) -> Iterator[Layer]:
        if not self._has_experts(block):
            usual = self.size("intermediate_size", 4 * self.hidden if self.family in _UNGATED else None)
            yield from self._mlp("", "mlp", self.size("intermediate_size_mlp", usual))
            return
        width = self.size("moe_intermediate_size", 0) or self.size("intermediate_size")
        yield Layer("router", "mlp.gate", self.experts, self.hidden, self.family in _ALL_BIASED, quantizable=False)
        yield from self._mlp("expert ", "mlp.experts.0", width, routed=True)
        shared = self.size("n_shared_experts", 0) or self.family == "llama4_text"
        if shared_width := self.size("shared_expert_intermediate_size", 0) or shared * width:
            yield from self._mlp("shared ", "mlp.shared_experts", shared_width)

    def _attends(self, block: int) -> bool:
        kinds = self.config.get("layer_types")
        return not isinstance(kinds, list) or block >= len(kinds) or kinds[block] in _ATTENTION_KINDS

    def layers(self) -> Iterator[tuple[str, Layer]]:
        """Each layer of each block, with its full name."""
        attention = list(self._latent_attention() if self.config.get("kv_lora_rank") else self._attention())
        for block in range(self.blocks):
            for layer in (*attention * self._attends(block), *self._feed_forward(block)):
                yield f"model.layers.{block}.{layer.module}", layer
        if vocabulary := self.size("vocab_size", 0):
            yield (
                "lm_head",
                Layer("lm_head", "lm_head", ceil_div(vocabulary, self.ranks), self.hidden, quantizable=False),
            )

    def notes(self) -> list[str]:
        notes = [f"counts are for one forward pass at each number of tokens, on one GPU of {self.ranks}"]
        notes += ["tokens are assumed to spread evenly over the experts, which run one by one"] * (self.experts > 1)
        activation = str(self.config.get("hidden_act") or self.config.get("activation_function") or "silu")
        if not (self.family in _UNGATED or "gemma" in self.family or activation in ("silu", "swish", "swiglu")):
            notes.append(
                f"the MLP of {shown(self.family)} is assumed to have a gate; without one, gate_up has half the n"
            )
        if others := sum(not self._attends(block) for block in range(self.blocks)):
            notes.append(f"{others} blocks have something else in place of attention, which is left out")
        return notes


def model_problems(config: dict[str, Any], types: ModelTypes, tokens: Sequence[int], ranks: int) -> Iterator[Found]:
    """The products of one forward pass for each number of tokens."""
    model = Model(config, ranks)
    uses = Counter((layer, layer.quantizable and types.quantizes(name)) for name, layer in model.layers())
    notes = (*model.notes(), *types.notes)
    for count in tokens:
        for (layer, quantized), blocks in uses.items():
            products_by_rows = {count: 1}
            if layer.routed:
                each, left_over = divmod(count * model.size("num_experts_per_tok"), model.experts)
                products_by_rows = {each: model.experts - left_over, each + 1: left_over}
            recipe = types.quantized if quantized else types.plain
            for rows, products in products_by_rows.items():
                if rows and products:
                    spec = linear(rows, layer.n, layer.k, recipe, bias=types.wide if layer.bias else None)
                    yield Found(spec, blocks * products, layer.label, notes)
