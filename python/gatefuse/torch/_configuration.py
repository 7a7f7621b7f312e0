"""Gives transformers' names to what the native registry reads from a GGUF file."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gatefuse import _native
from gatefuse._conventions import Conventions
from gatefuse._kinds import other_kind
from gatefuse._native import UnsupportedError

if TYPE_CHECKING:
    from gatefuse._native import ModelFacts, RoutingFacts

Settings = dict[str, Any]
Choice = tuple[str, Settings]  # the model type, and what it adds to the common settings or changes in them


def _rope(facts: "ModelFacts", **more: Any) -> Settings:
    rope = facts["rope"] | more
    if rope["rope_type"] != "yarn":
        del rope["attention_factor"]  # transformers has a setting for it with YaRN alone
    return rope


def _partial_rope(facts: "ModelFacts") -> Settings:
    share = facts["rotated_size"] / facts["head_size"]
    return {"rope_parameters": _rope(facts, partial_rotary_factor=share), "partial_rotary_factor": share}


def _common(facts: "ModelFacts") -> Settings:
    return {
        "vocab_size": facts["vocabulary"],
        "hidden_size": facts["hidden_size"],
        "intermediate_size": facts["dense_size"] or facts["ffn_size"],
        "num_hidden_layers": facts["layers"],
        "num_attention_heads": facts["heads"],
        "num_key_value_heads": facts["kv_heads"],
        "head_dim": facts["head_size"],
        "max_position_embeddings": facts["trained_context"],
        "rms_norm_eps": facts["eps"],
        "rope_parameters": _rope(facts),
        "tie_word_embeddings": facts["tied_head"],
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _routing(facts: "ModelFacts") -> "RoutingFacts":
    if facts["routing"] is None:
        raise ValueError("expected layers with experts, got none")
    return facts["routing"]


def _experts(facts: "ModelFacts", count: str, width: str = "moe_intermediate_size") -> Settings:
    routing = _routing(facts)
    return {count: routing["experts"], width: facts["ffn_size"], "num_experts_per_tok": routing["top_k"]}


def _llama(facts: "ModelFacts", file: Conventions) -> Choice:
    if facts["routing"] is None:
        return "llama", {}
    return "mixtral", _experts(facts, "num_local_experts", "intermediate_size")


def _qwen_experts(facts: "ModelFacts") -> Settings:
    return _experts(facts, "num_experts") | {"norm_topk_prob": _routing(facts)["normalize"]}


def _with_shared(facts: "ModelFacts") -> Settings:
    return _qwen_experts(facts) | {"shared_expert_intermediate_size": _routing(facts)["shared_size"]}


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


def _granite(facts: "ModelFacts", file: Conventions) -> Choice:
    multipliers = {one.setting: one.value for one in _multipliers(facts)}
    if facts["routing"] is None:
        return "granite", multipliers
    return "granitemoe", _experts(facts, "num_local_experts", "intermediate_size") | multipliers


def _after_dense_layers(facts: "ModelFacts", file: Conventions) -> Settings:
    """As DeepSeek and GLM have their experts."""
    dense = {"first_k_dense_replace": file.key("leading_dense_block_count", 0)}
    if facts["routing"] is None:
        return dense
    return (
        dense
        | _experts(facts, "n_routed_experts")
        | {
            "n_shared_experts": facts["routing"]["shared_size"] // facts["ffn_size"],
            "norm_topk_prob": facts["routing"]["normalize"],
            "routed_scaling_factor": float(file.key("expert_weights_scale") or 1),
            "n_group": file.key("expert_group_count") or 1,
            "topk_group": file.key("expert_group_used_count") or 1,
        }
    )


def _deepseek(facts: "ModelFacts", file: Conventions) -> Choice:
    rope = _rope(facts)
    # With this key, YaRN's correction goes to the whole score, and not only to its rotated part.
    if rope["rope_type"] == "yarn" and (multiplier := file.key("rope.scaling.yarn_log_multiplier")):
        rope |= {"attention_factor": 1.0, "mscale": 10 * multiplier, "mscale_all_dim": 10 * multiplier}
    is_sigmoid = facts["routing"] is not None and facts["routing"]["sigmoid"]
    return "deepseek_v3" if is_sigmoid else "deepseek_v2", _after_dense_layers(facts, file) | {
        "rope_parameters": rope,
        "num_key_value_heads": facts["heads"],
        "q_lora_rank": None if file.has("blk.0.attn_q") else file.key("attention.q_lora_rank"),
        "kv_lora_rank": file.key("attention.kv_lora_rank"),
        "qk_rope_head_dim": facts["rotated_size"],
        "head_dim": facts["rotated_size"],
        "qk_nope_head_dim": facts["head_size"] - facts["rotated_size"],
        "v_head_dim": file.key("attention.value_length_mla", facts["value_size"]),
    }


def _glm(facts: "ModelFacts", file: Conventions) -> Choice:
    norms = {"use_qk_norm": file.has("blk.0.attn_q_norm")}
    return "glm4_moe", _after_dense_layers(facts, file) | _partial_rope(facts) | norms


def _gpt_oss(facts: "ModelFacts", file: Conventions) -> Choice:
    rope = _rope(facts)
    if "truncate" in rope:
        rope["truncate"] = file.key("rope.scaling.yarn_truncate", False)
    own = {"rope_parameters": rope, "sliding_window": file.key("attention.sliding_window")}
    return "gpt_oss", _experts(facts, "num_local_experts", "intermediate_size") | own


def _gemma(facts: "ModelFacts", file: Conventions) -> Settings:
    window, pattern = file.key("attention.sliding_window", 0), file.key("attention.sliding_window_pattern", 6)
    layers = range(facts["layers"])
    if not isinstance(pattern, list):
        pattern = [pattern == 0 or layer % pattern != pattern - 1 for layer in layers]
    local = {"rope_type": "default", "rope_theta": file.key("rope.freq_base_swa") or 10000.0}
    return {
        "layer_types": [
            "sliding_attention" if window and pattern[layer] else "full_attention" for layer in layers
        ],
        "sliding_window": window or facts["trained_context"],
        "rope_parameters": {"full_attention": _rope(facts), "sliding_attention": local},
        "final_logit_softcapping": file.key("final_logit_softcapping") or None,
    }


def _gemma3(facts: "ModelFacts", file: Conventions) -> Choice:
    # No key says that the 27B model scales its scores by its hidden size per head.
    scalar = facts["hidden_size"] // facts["heads"] if facts["layers"] == 62 else facts["head_size"]
    return "gemma3_text", _gemma(facts, file) | {"query_pre_attn_scalar": scalar}


def _gemma4(facts: "ModelFacts", file: Conventions) -> Choice:
    settings = _gemma(facts, file)
    kinds, last = settings["layer_types"], facts["layers"] - 1
    if kinds[last] != "full_attention":
        raise UnsupportedError(
            "transformers' gemma4 has no window in its last layer; run the file with gatefuse.llm"
        )
    full = kinds.index("full_attention")
    kv_heads = [file.key("attention.head_count_kv", facts["heads"], layer) for layer in range(last + 1)]
    own = {"head_dim": facts["head_size"], "num_key_value_heads": kv_heads[full]}
    settings |= {
        "head_dim": file.key("attention.key_length_swa", facts["head_size"]),
        "per_layer_config": {layer: own for layer, kind in enumerate(kinds) if kind == "full_attention"},
        "attention_k_eq_v": not file.has(f"blk.{full}.attn_v") and not file.has(f"blk.{full}.attn_qkv"),
        "num_kv_shared_layers": file.key("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": file.shape(f"blk.{last}.ffn_down")[1] != facts["dense_size"],
        "hidden_size_per_layer_input": file.key("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": facts["vocabulary"],
    }
    if file.has("blk.0.ffn_gate_inp"):
        count, _, width = file.shape("blk.0.ffn_down_exps")
        settings |= {"enable_moe_block": True, "num_experts": count, "moe_intermediate_size": width}
        settings["top_k_experts"] = file.key("expert_used_count")
    return "gemma4_text", settings


def _lfm2(facts: "ModelFacts", file: Conventions) -> Choice:
    if file.key("attention.sliding_window"):
        raise UnsupportedError("transformers' lfm2 has no sliding window; run the file with gatefuse.llm")
    is_short = [file.has(f"blk.{layer}.shortconv.conv") for layer in range(facts["layers"])]
    settings = {
        "layer_types": ["conv" if short else "full_attention" for short in is_short],
        "norm_eps": facts["eps"],
        "conv_L_cache": file.key("shortconv.l_cache"),
    }
    if facts["routing"] is None:
        return "lfm2", settings | {"block_auto_adjust_ff_dim": False}
    dense = {"num_dense_layers": file.key("leading_dense_block_count", 0)}
    return "lfm2_moe", settings | _qwen_experts(facts) | dense


def _delta_rule(facts: "ModelFacts", file: Conventions) -> Settings:
    is_recurrent = [file.has(f"blk.{layer}.ssm_a") for layer in range(facts["layers"])]
    settings = _partial_rope(facts) | {
        "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in is_recurrent],
        "linear_conv_kernel_dim": file.key("ssm.conv_kernel"),
        "linear_key_head_dim": file.key("ssm.state_size"),
        "linear_value_head_dim": file.key("ssm.inner_size") // file.key("ssm.time_step_rank"),
        "linear_num_key_heads": file.key("ssm.group_count"),
        "linear_num_value_heads": file.key("ssm.time_step_rank"),
    }
    return settings if facts["routing"] is None else settings | _with_shared(facts)


def _qwen4(facts: "ModelFacts", file: Conventions) -> Choice:
    settings: Settings = _delta_rule(facts, file) | {
        "output_gate_type": "sigmoid",
        "num_experts": file.key("expert_count"),
        "num_experts_per_tok": file.key("expert_used_count"),
        "moe_intermediate_size": file.shape("blk.0.ffn_down_exps")[2],
        "shared_expert_intermediate_size": file.shape("blk.0.ffn_down_shexp")[1],
        "hc_count": file.key("hyper_connection.count"),
        "hc_lowrank": file.key("hyper_connection.low_rank"),
        "indexer_n_heads": file.key("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": file.key("attention.indexer.key_length"),
        "indexer_budget": file.key("attention.indexer.top_k"),
    }
    sparse = settings["layer_types"].index("full_attention")
    settings["indexer_compress_ratio"] = file.key("attention.compress_ratios", layer=sparse)
    if not settings["indexer_compress_ratio"]:  # such a file attends to all keys
        settings |= {"indexer_compress_ratio": 1, "indexer_budget": facts["trained_context"]}
    if layers := file.key("ple.layers"):
        heads = (file.key("ple.ngram_size") - 1) * file.key("ple.heads_per_ngram")
        settings |= {
            "ple_layer_ids": [layer + 1 for layer in layers],
            "ple_embed_dim": heads * file.key("embedding_length_per_layer_input"),
            "ple_conv_kernel_size": file.key("ple.conv_kernel"),
            "ngram_size": file.key("ple.ngram_size"),
            "heads_per_ngram": file.key("ple.heads_per_ngram"),
            "ngram_vocab_size_base": file.key("ple.head_vocab_sizes")[0],
            "eos_token_id": file.key("ple.eos_token_id"),
        }
    return "qwen4_exp_text", settings


class Counterpart(NamedTuple):
    """What transformers has for one of the registry's architectures."""

    settings: Callable[["ModelFacts", Conventions], Choice]
    # Its settings come from keys that only the engine checks, so a file must suit the engine too.
    needs_engine: bool = False


def _plain(model_type: str, settings: Callable[["ModelFacts"], Settings] = lambda facts: {}) -> Counterpart:
    return Counterpart(lambda facts, file: (model_type, settings(facts)))


def _hybrid(model_type: str) -> Counterpart:
    return Counterpart(lambda facts, file: (model_type, _delta_rule(facts, file)), needs_engine=True)


COUNTERPARTS = {
    "deepseek2": Counterpart(_deepseek, needs_engine=True),
    "gemma3": Counterpart(_gemma3, needs_engine=True),
    "gemma4": Counterpart(_gemma4, needs_engine=True),
    "glm4moe": Counterpart(_glm, needs_engine=True),
    "gpt-oss": Counterpart(_gpt_oss, needs_engine=True),
    "granite": Counterpart(_granite),
    "granitemoe": Counterpart(_granite),
    "lfm2": Counterpart(_lfm2, needs_engine=True),
    "lfm2moe": Counterpart(_lfm2, needs_engine=True),
    "llama": Counterpart(_llama),
    "olmoe": _plain("olmoe", lambda facts: _experts(facts, "num_experts", "intermediate_size")),
    "qwen2": _plain("qwen2"),
    "qwen2moe": _plain("qwen2_moe", _with_shared),
    "qwen3": _plain("qwen3"),
    "qwen35": _hybrid("qwen3_5_text"),
    "qwen35moe": _hybrid("qwen3_5_moe_text"),
    "qwen3moe": _plain("qwen3_moe", _qwen_experts),
    "qwen3next": _hybrid("qwen3_next"),
    # The files hold only the text model, which on text is Qwen3.
    "qwen3vl": _plain("qwen3"),
    "qwen3vlmoe": _plain("qwen3_moe", _qwen_experts),
    "qwen4exp": Counterpart(_qwen4, needs_engine=True),
}


def find_counterpart(metadata: Mapping[str, Any]) -> Counterpart:
    name = metadata.get("general.architecture")
    if kind := other_kind(metadata):
        raise UnsupportedError(f"expected a language model, got {kind}")
    if isinstance(name, str) and name in COUNTERPARTS:
        return COUNTERPARTS[name]
    shown = "nothing" if name is None else "a list" if isinstance(name, list) else repr(name)[:80]
    advice = "; run the file with gatefuse.llm" if name in _native.architectures() else ""
    raise UnsupportedError(
        f"expected one of the architectures {', '.join(COUNTERPARTS)}, got {shown}{advice}"
    )


def configure(facts: "ModelFacts", file: Conventions) -> Any:
    """The configuration of transformers for this model."""
    from transformers import AutoConfig

    name = file.architecture
    model_type, settings = COUNTERPARTS[name].settings(facts, file)
    whole_heads = {"attention.value_length": facts["value_size"]}
    if "partial_rotary_factor" not in settings:
        whole_heads["rope.dimension_count"] = facts["rotated_size"]
    for key, size in whole_heads.items():
        if size != facts["head_size"] and "v_head_dim" not in settings:
            raise UnsupportedError(f"{name}.{key}: expected {facts['head_size']}, got {size}")
    for key, setting, value, neutral in _multipliers(facts):
        if setting not in settings and not math.isclose(value, neutral, rel_tol=1e-6):
            raise UnsupportedError(
                f"{name}.{key}: transformers' {model_type} has no such multiplier; "
                "run the file with gatefuse.llm"
            )
    return AutoConfig.for_model(model_type, **_common(facts) | settings)
