"""Turns a GGUF file's metadata into a configuration of transformers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gatefuse._gguf import GGUFFile
from gatefuse._native import UnsupportedError

Settings = dict[str, Any]


class Keys:
    """The checked keys of the file's own architecture."""

    def __init__(self, file: GGUFFile) -> None:
        self.architecture = file.metadata.get("general.architecture")
        self.tensors = file.tensors
        self.native = file._contents()[0]
        self._metadata = file.metadata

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
    rotation = keys.native.rotation()
    if rotation["rope_type"] != "yarn":
        del rotation["attention_factor"]
    return rotation


def rotation_magnitude(keys: Keys) -> float:
    """transformers has a setting for this with YaRN alone."""
    return float(keys.native.rotation()["attention_factor"])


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


def _multipliers(keys: Keys) -> dict[str, tuple[str, float]]:
    """Each key's setting in Granite, and the value that changes nothing."""
    return {
        "attention.scale": ("attention_multiplier", keys.head_size() ** -0.5),
        "embedding_scale": ("embedding_multiplier", 1.0),
        "residual_scale": ("residual_multiplier", 1.0),
        "logit_scale": ("logits_scaling", 1.0),
    }


def _granite_moe(keys: Keys) -> tuple[str, Settings]:
    return "granitemoe", _experts(keys, "num_local_experts", "intermediate_size") | {
        setting: keys.multiplier(key, neutral) for key, (setting, neutral) in _multipliers(keys).items()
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


def find_architecture(name: object) -> Architecture:
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise UnsupportedError(
            f"expected one of the architectures {', '.join(_ARCHITECTURES)}, got {_shown(name)}"
        )
    return _ARCHITECTURES[name]


def configure(keys: Keys) -> tuple[Architecture, Any]:
    from transformers import AutoConfig

    architecture = find_architecture(keys.architecture)
    keys.native.refuse_variants()
    common = _common(keys)
    model_type, settings = architecture.settings(keys)
    for key, (setting, neutral) in _multipliers(keys).items():
        if setting not in settings and not math.isclose(keys.multiplier(key, neutral), neutral, rel_tol=1e-6):
            raise UnsupportedError(
                f"{keys.architecture}.{key}: transformers' {model_type} has no such multiplier; "
                "run the file with gatefuse.llm"
            )
    return architecture, AutoConfig.for_model(model_type, **common, **settings)
