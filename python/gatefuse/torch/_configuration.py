"""Turns a GGUF file's metadata into a configuration of transformers."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gatefuse._native import UnsupportedError
from gatefuse._packed import Packed

Settings = dict[str, Any]


class Keys:
    """The checked keys of the file's own architecture."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Packed]) -> None:
        self.architecture = metadata.get("general.architecture")
        self.tensors = tensors
        self._metadata = metadata

    def get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self.architecture}.{name}", default)

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise ValueError(f"{self.architecture}.{name}: expected a positive integer, got {_shown(value)}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{self.architecture}.{name}: expected a number from 0 on, got {_shown(value)}")
        return float(value)

    def multiplier(self, name: str, unused: float = 1.0) -> float:
        """Files store 0 for one that is not used."""
        return self.number(name, 0) or unused

    def size(self, tensor: str, axis: int) -> int:
        if tensor not in self.tensors:
            raise ValueError(f"the tensor {tensor!r} is missing")
        shape = self.tensors[tensor].shape
        if len(shape) < 2:
            raise ValueError(f"{tensor}: expected a matrix, got shape {list(shape)}")
        return shape[axis]

    def head_size(self) -> int:
        return self.count(
            "attention.key_length", self.count("embedding_length") // self.count("attention.head_count")
        )


def _shown(value: object) -> str:
    return "nothing" if value is None else "a list" if isinstance(value, list) else repr(value)[:80]


def _rotation(keys: Keys) -> Settings:
    for name in ("rope.dimension_count", "attention.value_length"):
        if keys.count(name, keys.head_size()) != keys.head_size():
            raise UnsupportedError(
                f"{keys.architecture}.{name}: expected {keys.head_size()}, got {keys.get(name)}"
            )
    rotation = {"rope_type": "default", "rope_theta": keys.multiplier("rope.freq_base", 10000.0)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.multiplier("rope.scaling.factor", keys.multiplier("rope.scale_linear"))
    if kind not in ("none", "linear", "yarn"):
        raise UnsupportedError(
            f"{keys.architecture}.rope.scaling.type: expected none, linear or yarn, got {_shown(kind)}"
        )
    if kind == "none" or factor == 1:
        return rotation
    rotation.update(rope_type=kind, factor=factor)
    if kind == "yarn":
        original = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
        rotation["original_max_position_embeddings"] = original
        for name in ("beta_fast", "beta_slow"):
            if value := keys.multiplier(f"rope.scaling.yarn_{name}", 0):
                rotation[name] = value
        if value := keys.multiplier("rope.scaling.yarn_attn_factor", 0):
            rotation["attention_factor"] = value
    return rotation


def _common(keys: Keys) -> Settings:
    heads = keys.count("attention.head_count")
    key_heads = keys.count("attention.head_count_kv", heads)
    if heads % key_heads != 0:
        raise ValueError(
            f"{keys.architecture}.attention.head_count_kv: expected a divisor of {heads}, got {key_heads}"
        )
    layers = keys.count("block_count")
    keys.size(f"blk.{layers - 1}.attn_q.weight", 0)  # before that many layers are built
    return {
        "vocab_size": keys.size("token_embd.weight", 0),
        "hidden_size": keys.count("embedding_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": keys.head_size(),
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rotation(keys),
        "tie_word_embeddings": "output.weight" not in keys.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _experts(keys: Keys, count: str, width: str) -> Settings:
    return {
        count: keys.count("expert_count"),
        width: keys.size("blk.0.ffn_down_exps.weight", -1),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _llama(keys: Keys) -> tuple[str, Settings]:
    if keys.get("expert_count"):
        return "mixtral", _experts(keys, "num_local_experts", "intermediate_size")
    return "llama", {"intermediate_size": keys.size("blk.0.ffn_down.weight", -1)}


def _qwen2_moe(keys: Keys) -> tuple[str, Settings]:
    shared = {"shared_expert_intermediate_size": keys.size("blk.0.ffn_down_shexp.weight", -1)}
    return "qwen2_moe", _experts(keys, "num_experts", "moe_intermediate_size") | shared


def _qwen3_moe(keys: Keys) -> tuple[str, Settings]:
    return "qwen3_moe", _experts(keys, "num_experts", "moe_intermediate_size") | {"norm_topk_prob": True}


def _granite_moe(keys: Keys) -> tuple[str, Settings]:
    return "granitemoe", _experts(keys, "num_local_experts", "intermediate_size") | {
        "attention_multiplier": keys.multiplier("attention.scale", keys.head_size() ** -0.5),
        "embedding_multiplier": keys.multiplier("embedding_scale"),
        "residual_multiplier": keys.multiplier("residual_scale"),
        "logits_scaling": keys.multiplier("logit_scale"),
    }


class Architecture(NamedTuple):
    settings: Callable[[Keys], tuple[str, Settings]]  # the model type of transformers, and what it adds
    interleaved: bool = False  # the rows of q and k are ordered for the rotation of neighbours
    feed_forward: str = "mlp"  # its name in a layer


_ARCHITECTURES = {
    "granitemoe": Architecture(_granite_moe, interleaved=True, feed_forward="block_sparse_moe"),
    "llama": Architecture(_llama, interleaved=True),
    "qwen2moe": Architecture(_qwen2_moe),
    "qwen3moe": Architecture(_qwen3_moe),
}


def configure(keys: Keys) -> tuple[Architecture, Any]:
    from transformers import AutoConfig

    if not isinstance(keys.architecture, str) or keys.architecture not in _ARCHITECTURES:
        raise UnsupportedError(
            f"expected one of the architectures {', '.join(_ARCHITECTURES)}, got {_shown(keys.architecture)}"
        )
    architecture = _ARCHITECTURES[keys.architecture]
    common = _common(keys)
    model_type, settings = architecture.settings(keys)
    return architecture, AutoConfig.for_model(model_type, **common, **settings)
