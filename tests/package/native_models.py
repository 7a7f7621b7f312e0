"""The architectures that only the native decoder runs, with the layouts that their files have."""

import numpy as np
from whole_models import RECIPES as SHARED_RECIPES
from whole_models import Recipe, experts

KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 64, 64


def gpt_oss_shape(name, shape):
    return (shape[0], shape[2], shape[1]) if len(shape) == 3 else shape


def gpt_oss_parameter(name, values):
    """transformers has the matrices transposed, and gate and up interleaved."""
    if "gate_up" in name:
        values = np.stack(np.split(values, 2, axis=1), axis=2).reshape(values.shape)
    return values.swapaxes(1, 2) if values.ndim == 3 else values


def grouped(values, axis=0):
    """Value heads from the file's tiled order into groups by key head."""
    values = np.moveaxis(values, axis, 0)
    heads = values.reshape(VALUE_HEADS // KEY_HEADS, KEY_HEADS, -1, *values.shape[1:]).swapaxes(0, 1)
    return np.moveaxis(heads.reshape(values.shape), 0, axis)


def qwen35_parameter(name, values):
    kind = name.removesuffix(".weight").rpartition(".")[2]
    if kind in ("attn_qkv", "ssm_conv1d"):
        keys = 2 * KEY_HEADS * KEY_SIZE
        values = np.concatenate([values[:keys], grouped(values[keys:])])
        return values[:, None] if kind == "ssm_conv1d" else values
    if kind in ("attn_gate", "ssm_alpha", "ssm_beta", "bias"):
        return grouped(values)
    if kind == "ssm_a":
        return np.log(-grouped(values))
    if kind == "ssm_out":
        return grouped(values, 1)
    return values - 1 if kind.endswith("norm") and kind != "ssm_norm" else values


def qwen35(architecture, model_type, feed_forward, **more):
    return Recipe(
        architecture,
        model_type,
        feed_forward
        | {
            "head_dim": 256,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": KEY_HEADS,
            "linear_num_value_heads": VALUE_HEADS,
            "linear_key_head_dim": KEY_SIZE,
            "linear_value_head_dim": VALUE_SIZE,
            "rope_parameters": {"partial_rotary_factor": 0.25},
        },
        {
            "attention.key_length": 256,
            "attention.value_length": 256,
            "full_attention_interval": 2,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": KEY_SIZE,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": VALUE_HEADS,
            "ssm.inner_size": VALUE_HEADS * VALUE_SIZE,
        },
        names={
            "ffn_norm": "post_attention_norm",
            "linear_attn.dt_bias": "ssm_dt.bias",
            "linear_attn.A_log": "ssm_a",
            "linear_attn.in_proj_qkv": "attn_qkv",
            "linear_attn.in_proj_z": "attn_gate",
            "linear_attn.in_proj_a": "ssm_alpha",
            "linear_attn.in_proj_b": "ssm_beta",
            "linear_attn.out_proj": "ssm_out",
            "linear_attn.": "ssm_",
        },
        stored_shape=lambda name, shape: (shape[0], shape[2]) if "conv1d" in name else shape,
        as_parameter=qwen35_parameter,
        **more,
    )


def gemma3(layers, window_base, scaling, keys):
    """Of every six layers, the first five have a window, and a rotation that is never scaled."""
    return Recipe(
        "gemma3",
        "gemma3_text",
        {
            "intermediate_size": 512,
            "head_dim": 128,
            "query_pre_attn_scalar": 128,
            "sliding_window": 5,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": window_base},
                "full_attention": {"rope_type": "default", "rope_theta": 500.0, **scaling},
            },
        },
        {"attention.key_length": 128, "attention.value_length": 128, "attention.sliding_window": 5, **keys},
        layers=layers,
        names={
            "ffn_norm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        },
        as_parameter=lambda name, values: values - 1 if "norm" in name else values,
    )


QWEN35_EXPERTS = experts("num_experts", moe_intermediate_size=256, shared_expert_intermediate_size=256)
QWEN35_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}

RECIPES = SHARED_RECIPES | {
    "qwen3": Recipe(
        "qwen3",
        "qwen3",
        {"intermediate_size": 512, "head_dim": 128, "tie_word_embeddings": True},
        {"attention.key_length": 128, "attention.value_length": 128},
    ),
    "gpt-oss": Recipe(
        "gpt-oss",
        "gpt_oss",
        experts("num_local_experts", intermediate_size=288, head_dim=64, sliding_window=5)
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 32,
                "truncate": False,
            }
        },
        {
            "attention.sliding_window": 5,
            "expert_feed_forward_length": 288,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 32,
        },
        names={
            "ffn_norm": "post_attention_norm",
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.router": "ffn_gate_inp",
            "weight_bias": "bias",
        },
        stored_shape=gpt_oss_shape,
        as_parameter=gpt_oss_parameter,
    ),
    "gemma3": gemma3(
        7,
        50.0,
        {"rope_type": "linear", "factor": 8.0},
        {"rope.freq_base_swa": 50.0, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    # Older files do not hold the base of the layers with a window.
    "gemma3-older": gemma3(6, 10000.0, {}, {}),
    "qwen35": qwen35("qwen35", "qwen3_5_text", {"intermediate_size": 512}),
    "qwen35-joined": qwen35("qwen35", "qwen3_5_text", {"intermediate_size": 512}, joined=QWEN35_JOINED),
    "qwen35moe": qwen35("qwen35moe", "qwen3_5_moe_text", QWEN35_EXPERTS),
    "qwen35moe-joined": qwen35("qwen35moe", "qwen3_5_moe_text", QWEN35_EXPERTS, joined=QWEN35_JOINED),
}
