"""Small random models: each as a GGUF file, and as transformers' own on what PyPI's gguf decodes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
import transformers
from model_files import Type, random_weights

HIDDEN, HEADS, KEY_HEADS, EXPERTS, VOCABULARY = 256, 4, 2, 6, 288


@dataclass
class Recipe:
    architecture: str
    model_type: str
    settings: dict
    keys: dict = field(default_factory=dict)
    layers: int = 2
    merged: bool = False
    joined: dict = field(default_factory=dict)  # the first layer's matrices that the file holds as one
    names: dict = field(default_factory=dict)  # beyond NAMES, and applied after them
    stored_shape: Callable = lambda name, shape: shape
    as_parameter: Callable = lambda name, values: values  # undoes what the converter does


def experts(count_name, **more):
    return {count_name: EXPERTS, "num_experts_per_tok": 2, **more}


LLAMA_3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
RECIPES = {
    "qwen3moe": Recipe(
        "qwen3moe",
        "qwen3_moe",
        experts("num_experts", moe_intermediate_size=256, norm_topk_prob=True, head_dim=128),
        {"attention.key_length": 128, "attention.value_length": 128},
    ),
    "qwen3moe-yarn": Recipe(
        "qwen3moe",
        "qwen3_moe",
        experts("num_experts", moe_intermediate_size=256, norm_topk_prob=True)
        | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}},
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32},
        merged=True,
    ),
    "qwen2moe": Recipe(
        "qwen2moe",
        "qwen2_moe",
        experts("num_experts", moe_intermediate_size=288, shared_expert_intermediate_size=352),
    ),
    "mixtral": Recipe("llama", "mixtral", experts("num_local_experts", intermediate_size=256)),
    "llama": Recipe(
        "llama",
        "llama",
        {
            "intermediate_size": 512,
            "attention_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0},
        },
        {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
    ),
    "llama-3": Recipe(
        "llama",
        "llama",
        {
            "intermediate_size": 288,
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "llama3", **LLAMA_3},
        },
    ),
    "granitemoe": Recipe(
        "granitemoe",
        "granitemoe",
        experts("num_local_experts", intermediate_size=256, tie_word_embeddings=True, logits_scaling=6.0)
        | {"attention_multiplier": 0.0625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22},
        {"attention.scale": 0.0625, "embedding_scale": 12.0, "residual_scale": 0.22, "logit_scale": 6.0},
    ),
}

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "block_sparse_moe.router": "mlp.gate",
    "block_sparse_moe": "mlp",
    "mlp.gate.": "ffn_gate_inp.",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate_up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


EXPERT_SIZES = {
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


def file_tensors(recipe, name, data):
    """What llama.cpp's converter makes of one parameter."""
    if recipe.architecture in ("llama", "granitemoe") and name.split(".")[-2] in ("attn_q", "attn_k"):
        heads = HEADS if "attn_q" in name else KEY_HEADS
        data = data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
    if "gate_up" in name and not recipe.merged:
        halves = np.split(data, 2, axis=1)
        return {
            name.replace("gate_up", part): half.copy()
            for part, half in zip(("gate", "up"), halves, strict=True)
        }
    return {name: data.reshape(-1) if "inp_shexp" in name else data}


def write_keys(writer, keys):
    adders = {int: "uint32", float: "float32", bool: "bool", str: "string", list: "array"}
    for key, value in keys.items():
        getattr(writer, f"add_{adders[type(value)]}")(key, value)


def write_file(path, architecture, keys, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    write_keys(writer, keys)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_whole_model(path, recipe, edit=None):
    """Gives transformers' dense model. `edit` may change the keys and the tensors before they are written."""
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS}
    rotation = recipe.settings.get("rope_parameters", {})
    if "full_attention" not in rotation:  # or else each kind of layer has its own
        rotation = {"rope_theta": 500.0, "rope_type": "default", **rotation}
    config = transformers.AutoConfig.for_model(
        recipe.model_type,
        vocab_size=VOCABULARY,
        num_hidden_layers=recipe.layers,
        max_position_embeddings=128,
        rms_norm_eps=1e-3,
        eos_token_id=None,
        **sizes | recipe.settings | {"rope_parameters": rotation},
    )
    dense = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    rng, tensors = np.random.default_rng(0), {}
    for name, parameter in dense.named_parameters():
        for own, stored in (*NAMES.items(), *recipe.names.items()):
            name = name.replace(own, stored)
        shape = recipe.stored_shape(name, tuple(parameter.shape))
        packed = "Q8_0" if shape[-1] % 256 else "Q6_K" if "down" in name or "attn_v" in name else "Q4_K"
        kind = Type["F32" if len(shape) == 1 or re.search("gate_inp|bias|conv1d", name) else packed]
        data = random_weights(rng, kind.name, shape, shape[-1] ** -0.5 if len(shape) > 1 else 0.3)
        data += "norm" in name
        data = -np.abs(data) if name.endswith("ssm_a") else data
        parameter.copy_(torch.from_numpy(recipe.as_parameter(name, gguf.dequantize(data, kind))))
        tensors |= {key: (value, kind) for key, value in file_tensors(recipe, name, data).items()}
    for name, parts in recipe.joined.items():
        matrices, kinds = zip(*(tensors.pop(f"blk.0.{part}.weight") for part in parts), strict=True)
        tensors[f"blk.0.{name}.weight"] = np.concatenate(matrices), kinds[0]
    if rotation.get("rope_type") == "llama3":
        factors = 500.0 ** (-np.arange(32) / 32) / dense.model.rotary_emb.inv_freq.numpy()
        tensors["rope_freqs.weight"] = factors.astype(np.float32), Type.F32

    keys = {
        "block_count": recipe.layers,
        "context_length": 128,
        "embedding_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KEY_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-3,
        "rope.freq_base": 500.0,
        "vocab_size": VOCABULARY,
        "feed_forward_length": recipe.settings.get("intermediate_size", 256),
        **{
            key: recipe.settings[setting]
            for setting, key in EXPERT_SIZES.items()
            if setting in recipe.settings
        },
        **(
            {"expert_count": EXPERTS, "expert_used_count": 2}
            if "num_experts_per_tok" in recipe.settings
            else {}
        ),
        **recipe.keys,
    }
    keys = {f"{recipe.architecture}.{key}": value for key, value in keys.items()}
    if edit:
        edit(keys, tensors)
    write_file(path, keys.pop("general.architecture", recipe.architecture), keys, tensors)
    return dense


def byte_level_vocabulary():
    from tokenizers.pre_tokenizers import ByteLevel

    merges = ["h e", "l l", "he ll", "hell o", "Ġ hello", "1 2"]
    plain = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges)]
    special = {"<|start|>": 3, "<|stop|>": 3, "<|im_end|>": 3, "<think>": 4}
    unused = VOCABULARY - len(plain) - len(special)
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*plain, *special, *(f"[PAD{index}]" for index in range(unused))],
        "token_type": [*[1] * len(plain), *special.values(), *[5] * unused],
        "merges": merges,
        "bos_token_id": len(plain),
        "eos_token_id": len(plain) + 1,
    }
    template = "{% for message in messages %}{{ bos_token + message.content + eos_token }}{% endfor %}"
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": template
    }


def with_vocabulary(keys, tensors):
    keys.update(byte_level_vocabulary())
