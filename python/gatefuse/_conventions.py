"""Where llama.cpp's converter puts each weight of a transformers model, and how it reorders it.

It serves both ways: `load_gguf` fills a model from a file, and the engine takes adapters from PEFT.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.int64]

# Of several names, the first that the file has counts.
_OUTSIDE = {
    "embed_tokens": "token_embd",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "norm": "output_norm",
    "embedding_norm": "token_embd_norm",
    "lm_head": "output",
    "hyper_connection_mixer.hc_norm": "output_hc_norm",
    "hyper_connection_mixer.input_mix_weight_down": "output_hc_down",
    "hyper_connection_mixer.input_mix_weight_up": "output_hc_up",
}
_STREAMS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "operator_norm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm ffn_norm",
    "ffn_norm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"self_attn.{part}_{norm}": f"attn_{part}_norm" for part in "qk" for norm in ("norm", "layernorm")},
    **{f"self_attn.{part}_a_layernorm": f"attn_{part}_a_norm" for part in ("q", "kv")},
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.o_proj": "attn_output",
    "self_attn.out_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.indexer.index_qk_proj": "indexer.q_proj+indexer.k_proj",
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"feed_forward.w{number}": f"ffn_{part}" for number, part in enumerate(("gate", "down", "up"), 1)},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkvz": "ssm_in attn_qkv+attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "router.scale": "ffn_gate_inp.scale",
    **{f"attn_hyper_connection.{own}": f"hc_attn_{stored}" for own, stored in _STREAMS.items()},
    **{f"mlp_hyper_connection.{own}": f"hc_ffn_{stored}" for own, stored in _STREAMS.items()},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_INTERLEAVED = ("llama", "granite", "granitemoe")  # whose q and k are ordered for the rotation of neighbours
_TILED = ("qwen35", "qwen35moe", "qwen4exp")  # whose value heads go round the key heads


class Part(NamedTuple):
    """Some rows of the tensors `name`.weight and `name`.bias."""

    name: str
    rows: slice = slice(None)


@dataclass
class Source:
    """With the parts one below the other, transformers' weight is their `[rows][:, columns]`."""

    parts: list[Part]
    rows: Order | None = None
    columns: Order | None = None


def _swapped(first: int, second: int, size: int) -> Order:
    """Reads [first, second, size] as [second, first, size]."""
    return (
        np.arange(first * second * size, dtype=np.int64).reshape(first, second, size).swapaxes(0, 1).ravel()
    )


class Conventions:
    """Those of one file, whose keys the engine has checked."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
        self._metadata, self._tensors = metadata, tensors
        self.architecture: str = metadata["general.architecture"]

    def key(self, name: str, absent: Any = None, layer: int | None = None) -> Any:
        """Without the architecture's prefix. With `layer`, a list gives that layer's entry."""
        value = self._metadata.get(f"{self.architecture}.{name}", absent)
        return value[layer] if layer is not None and isinstance(value, list) else value

    def has(self, name: str) -> bool:
        return name in self._tensors or f"{name}.weight" in self._tensors

    def matrix_shape(self, name: str) -> tuple[int, ...] | None:
        """Also of `attn_kv_b` in a file that holds it as two banks of heads. None if there is none."""
        if f"{name}.weight" in self._tensors:
            return self.shape(name)
        banks = [name.replace("attn_kv_b", f"attn_{part}_b") for part in "kv"]
        if not all(f"{bank}.weight" in self._tensors and len(self.shape(bank)) == 3 for bank in banks):
            return None
        (heads, latent, keys), (_, values, _) = map(self.shape, banks)
        return heads * (keys + values), latent

    def shape(self, name: str) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._tensors[f"{name}.weight"].shape
        return shape

    def source(self, name: str) -> Source | None:
        """Of a module, or of a parameter that is no module's weight. None for one that no file has."""
        found = re.fullmatch(r"(?:(?:model|language_model)\.)*(?:layers\.(\d{1,5})\.)?(.*)", name, re.DOTALL)
        assert found is not None
        if found[2] == "ple.ple_embedding.ngram_embedding":
            return Source([Part("per_layer_token_embd")])
        if found[1] is None:
            return Source([Part(_OUTSIDE[found[2]])]) if found[2] in _OUTSIDE else None
        if found[2] not in _IN_LAYER:
            return None
        layer = int(found[1])
        choices = [
            [self._part(layer, one) for one in choice.split("+")] for choice in _IN_LAYER[found[2]].split()
        ]
        for parts in choices:
            if all(self.has(part.name) for part in parts):
                return Source(parts, *self._orders(layer, found[2], parts))
        return Source(choices[-1])

    def _part(self, layer: int, name: str) -> Part:
        """Some converters join the matrices of one input."""
        prefix = f"blk.{layer}."
        for joined, members in (
            ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
            *((f"hc_{of}_down_inject", (f"hc_{of}_down", f"hc_{of}_inject")) for of in ("attn", "ffn")),
        ):
            if name in members and not self.has(prefix + name) and self.has(prefix + joined):
                total = self.shape(prefix + joined)[0]
                cuts = [0, *self._cuts(layer, joined, total), total]
                return Part(prefix + joined, slice(cuts[members.index(name)], cuts[members.index(name) + 1]))
        return Part(prefix + name)

    def _cuts(self, layer: int, joined: str, total: int) -> list[int]:
        if joined == "attn_qkv_gate":
            return [total - self.key("ssm.inner_size")]
        if joined == "ssm_beta_alpha":
            return [total // 2]
        if joined != "attn_qkv":
            return [self.key("hyper_connection.low_rank")]
        heads = self.key("attention.head_count", layer=layer)
        size = self.shape(f"blk.{layer}.attn_output")[1] // heads
        keys = self.key("attention.head_count_kv", heads, layer) * size
        return [total - 2 * keys, total - keys]

    def _orders(self, layer: int, name: str, parts: list[Part]) -> tuple[Order | None, Order | None]:
        if self.architecture in _INTERLEAVED and name in ("self_attn.q_proj", "self_attn.k_proj"):
            queries = self.key("attention.head_count", layer=layer)
            size = self.key("attention.key_length", self.key("embedding_length") // queries, layer)
            heads = queries if "q_proj" in name else self.key("attention.head_count_kv", queries, layer)
            return (np.arange(heads)[:, None] * size + _swapped(size // 2, 2, 1)).ravel(), None
        if not name.startswith("linear_attn."):
            return None, None
        keys, values = self.key("ssm.group_count"), self.key("ssm.time_step_rank")
        key_rows, value_rows = keys * self.key("ssm.state_size"), self.key("ssm.inner_size")
        if len(parts) == 2:  # transformers has q, k, v and the gate of each key head together
            blocks = np.split(
                np.arange(2 * (key_rows + value_rows)), np.cumsum([key_rows, key_rows, value_rows])
            )
            return np.hstack([block.reshape(keys, -1) for block in blocks]).ravel(), None
        if self.architecture not in _TILED or keys == values or name == "linear_attn.norm":
            return None, None
        grouped = _swapped(values // keys, keys, value_rows // values)
        if name == "linear_attn.out_proj":
            return None, grouped
        if name in ("linear_attn.in_proj_qkv", "linear_attn.conv1d"):
            return np.concatenate([np.arange(2 * key_rows), 2 * key_rows + grouped]), None
        return grouped if name == "linear_attn.in_proj_z" else _swapped(values // keys, keys, 1), None
