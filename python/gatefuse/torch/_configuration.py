"""Gives transformers' names to what the native registry reads from a GGUF file."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from gatefuse import _native
from gatefuse._native import UnsupportedError

if TYPE_CHECKING:
    from gatefuse._native import ModelFacts, RoutingFacts

Settings = dict[str, Any]


def _common(name: str, facts: "ModelFacts") -> Settings:
    size = facts["head_size"]
    for key, other in (
        ("rope.dimension_count", facts["rotated_size"]),
        ("attention.value_length", facts["value_size"]),
    ):
        if other != size:
            raise UnsupportedError(f"{name}.{key}: expected {size}, got {other}")
    rope = dict(facts["rope"])
    if rope["rope_type"] != "yarn":
        del rope["attention_factor"]  # transformers has a setting for it with YaRN alone
    return {
        "vocab_size": facts["vocabulary"],
        "hidden_size": facts["hidden_size"],
        "num_hidden_layers": facts["layers"],
        "num_attention_heads": facts["heads"],
        "num_key_value_heads": facts["kv_heads"],
        "head_dim": size,
        "max_position_embeddings": facts["trained_context"],
        "rms_norm_eps": facts["eps"],
        "rope_parameters": rope,
        "tie_word_embeddings": facts["tied_head"],
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _routing(facts: "ModelFacts") -> "RoutingFacts":
    if facts["routing"] is None:
        raise ValueError("expected layers with experts, got none")
    return facts["routing"]


def _experts(facts: "ModelFacts", count: str, width: str) -> Settings:
    routing = _routing(facts)
    return {count: routing["experts"], width: facts["ffn_size"], "num_experts_per_tok": routing["top_k"]}


def _llama(facts: "ModelFacts") -> tuple[str, Settings]:
    if facts["routing"] is None:
        return "llama", {"intermediate_size": facts["ffn_size"]}
    return "mixtral", _experts(facts, "num_local_experts", "intermediate_size")


def _qwen_experts(facts: "ModelFacts") -> Settings:
    normalize = {"norm_topk_prob": _routing(facts)["normalize"]}
    return _experts(facts, "num_experts", "moe_intermediate_size") | normalize


def _qwen2_moe(facts: "ModelFacts") -> tuple[str, Settings]:
    shared = {"shared_expert_intermediate_size": _routing(facts)["shared_size"]}
    return "qwen2_moe", _qwen_experts(facts) | shared


def _qwen3_moe(facts: "ModelFacts") -> tuple[str, Settings]:
    return "qwen3_moe", _qwen_experts(facts)


class _Multiplier(NamedTuple):
    key: str
    setting: str  # Granite's
    value: float
    neutral: float = 1.0


def _multipliers(facts: "ModelFacts") -> list[_Multiplier]:
    return [
        _Multiplier(
            "attention.scale", "attention_multiplier", facts["attention_scale"], facts["head_size"] ** -0.5
        ),
        _Multiplier("embedding_scale", "embedding_multiplier", facts["embedding_scale"]),
        _Multiplier("residual_scale", "residual_multiplier", facts["residual_scale"]),
        _Multiplier("logit_scale", "logits_scaling", facts["logit_scale"]),
    ]


def _granite_moe(facts: "ModelFacts") -> tuple[str, Settings]:
    multipliers = {one.setting: one.value for one in _multipliers(facts)}
    return "granitemoe", _experts(facts, "num_local_experts", "intermediate_size") | multipliers


class Counterpart(NamedTuple):
    """What transformers has for one of the registry's architectures."""

    settings: Callable[["ModelFacts"], tuple[str, Settings]]  # the model type, and what it adds
    interleaved: bool = False  # the file orders the rows of q and k for the rotation of neighbours
    feed_forward: str = "mlp"  # its name in a layer


COUNTERPARTS = {
    "granitemoe": Counterpart(_granite_moe, interleaved=True, feed_forward="block_sparse_moe"),
    "llama": Counterpart(_llama, interleaved=True),
    "qwen2moe": Counterpart(_qwen2_moe),
    "qwen3moe": Counterpart(_qwen3_moe),
}


def find_counterpart(name: object) -> Counterpart:
    if isinstance(name, str) and name in COUNTERPARTS:
        return COUNTERPARTS[name]
    shown = "nothing" if name is None else "a list" if isinstance(name, list) else repr(name)[:80]
    advice = "; run the file with gatefuse.llm" if name in _native.architectures() else ""
    raise UnsupportedError(
        f"expected one of the architectures {', '.join(COUNTERPARTS)}, got {shown}{advice}"
    )


def configure(name: str, facts: "ModelFacts") -> Any:
    """The configuration of transformers for a model of this architecture."""
    from transformers import AutoConfig

    model_type, settings = COUNTERPARTS[name].settings(facts)
    for key, setting, value, neutral in _multipliers(facts):
        if setting not in settings and not math.isclose(value, neutral, rel_tol=1e-6):
            raise UnsupportedError(
                f"{name}.{key}: transformers' {model_type} has no such multiplier; "
                "run the file with gatefuse.llm"
            )
    return AutoConfig.for_model(model_type, **_common(name, facts), **settings)
