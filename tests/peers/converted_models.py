"""A small seeded transformers model of each architecture, for llama.cpp's converter."""

import json

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load, save_file
from whole_models import EXPERTS, VOCABULARY, byte_level_vocabulary, experts, write_file

ROTATION = {"rope_type": "default", "rope_theta": 500.0}
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "rope_parameters": ROTATION,
    "pad_token_id": None,
    "eos_token_id": None,
}
HEADS = {"head_dim": 32}
QWEN_EXPERTS = experts("num_experts", moe_intermediate_size=64)
QWEN3_EXPERTS = QWEN_EXPERTS | HEADS | {"norm_topk_prob": True}
SHARED = {"shared_expert_intermediate_size": 96}
SECTIONS = {"rope_parameters": ROTATION | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
QWEN35 = {
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": SECTIONS["rope_parameters"] | {"partial_rotary_factor": 0.25},
}
GRANITE = {
    "attention_multiplier": 0.0625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
GLM = experts("n_routed_experts", moe_intermediate_size=64, n_shared_experts=1, routed_scaling_factor=2.5) | {
    "head_dim": 64,
    "first_k_dense_replace": 1,
    "attention_bias": True,
    "num_nextn_predict_layers": 0,
    "partial_rotary_factor": 0.5,
    "rope_parameters": ROTATION | {"partial_rotary_factor": 0.5},
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
LATENT = experts("n_routed_experts", moe_intermediate_size=64, n_shared_experts=1) | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 32,
    "v_head_dim": 40,
}
DEEPSEEK_LITE = LATENT | {
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
# transformers knows the score by the model's type, and the converter by this setting.
SIGMOID = {"scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
DEEPSEEK3 = (
    LATENT
    | SIGMOID
    | {
        "n_group": 3,
        "topk_group": 2,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    }
)
# More heads than one expert_matmul takes.
MANY_HEADS = {"num_attention_heads": 128, "num_key_value_heads": 128, "qk_nope_head_dim": 8, "v_head_dim": 8}
GEMMA3 = HEADS | {
    "num_hidden_layers": 7,
    "query_pre_attn_scalar": 32,
    "final_logit_softcapping": 3.0,
    "sliding_window": 5,
    "rope_parameters": {
        "sliding_attention": ROTATION | {"rope_theta": 50.0},
        "full_attention": ROTATION | {"rope_type": "linear", "factor": 8.0},
    },
}
GEMMA4 = HEADS | {
    "global_head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 5,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": ROTATION | {"rope_theta": 50.0},
        "full_attention": ROTATION | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": EXPERTS,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": GEMMA4["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-3}
LFM2_EXPERTS = experts("num_experts", moe_intermediate_size=64, num_dense_layers=1)
QWEN3_NEXT = QWEN35 | {"rope_parameters": ROTATION | {"partial_rotary_factor": 0.25}}
QWEN4 = (
    QWEN35
    | QWEN3_EXPERTS
    | SHARED
    | {
        "head_dim": 128,
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_compress_ratio": 4,
        "indexer_budget": 16,
    }
)
NGRAMS = {
    "num_hidden_layers": 4,
    "layer_types": QWEN35["layer_types"] * 2,
    "ple_layer_ids": [3],
    "heads_per_ngram": 4,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 2,
    "eos_token_id": 234,  # the tests' text has it twice, and n-grams stop there
}
GPT_OSS = experts("num_local_experts", head_dim=64, sliding_window=5)

# By the architecture in the file, and after a space the variant.
MODELS = {
    "deepseek2 lite": ("deepseek_v2", DEEPSEEK_LITE),
    "deepseek2 lite joined": ("deepseek_v2", DEEPSEEK_LITE),
    "deepseek2 v3": ("deepseek_v3", DEEPSEEK3 | MANY_HEADS),
    "deepseek2 glm": ("glm4_moe_lite", LATENT | SIGMOID),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4_text", GEMMA4_LARGE),
    "gemma4 with experts": ("gemma4_text", GEMMA4_LARGE | GEMMA4_EXPERTS),
    "gemma4 with layer embeddings": ("gemma4_text", GEMMA4_SMALL),
    "glm4moe": ("glm4_moe", GLM),
    "glm4moe with norms and groups": ("glm4_moe", GLM | {"use_qk_norm": True, "n_group": 3, "topk_group": 2}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | experts("num_local_experts")),
    "lfm2": ("lfm2", LFM2),
    "lfm2moe": ("lfm2_moe", LFM2 | LFM2_EXPERTS),
    "llama": ("llama", {}),
    # Its converter writes this eps, whatever the model has.
    "olmoe": ("olmoe", experts("num_experts", num_key_value_heads=4, rms_norm_eps=1e-5)),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2moe": ("qwen2_moe", QWEN_EXPERTS | SHARED),
    "qwen3": ("qwen3", HEADS),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | QWEN_EXPERTS | SHARED),
    "qwen3moe": ("qwen3_moe", QWEN3_EXPERTS),
    "qwen3next": ("qwen3_next", QWEN3_NEXT | QWEN3_EXPERTS | SHARED | {"head_dim": 128}),
    "qwen3vl": ("qwen3_vl", HEADS | SECTIONS),
    "qwen3vlmoe": ("qwen3_vl_moe", QWEN3_EXPERTS | SECTIONS),
    "qwen4exp": ("qwen4_exp_text", QWEN4 | NGRAMS),
    "qwen4exp dense": ("qwen4_exp_text", QWEN4 | {"indexer_budget": 128}),
}


def made_model(model_type, settings):
    if "_vl" not in model_type:
        config = transformers.AutoConfig.for_model(model_type, **COMMON | settings)
        return transformers.AutoModelForCausalLM.from_config(config)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=COMMON | settings, vision_config=vision | {"deepstack_visual_indexes": [0]}
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def transpose_experts(path):
    """The published checkpoints, which the converter expects, have them the other way round."""
    tensors = load(path.read_bytes())
    save_file({key: one.mT.contiguous() if ".experts." in key else one for key, one in tensors.items()}, path)


def name_layers_as_published(path):
    """The converter knows a sparse layer only by the published name, which transformers replaces whenever it
    reads the settings. Without a model's type, the converter reads them itself."""
    settings = json.loads(path.read_text().replace("qwen_sparse_attention", "full_attention"))
    del settings["model_type"]
    path.write_text(json.dumps(settings))


def rewrite(source, target, edit):
    """Copies a file of F32 tensors, with `edit` as in write_whole_model."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    keys = {
        key: field.contents()
        for key, field in reader.fields.items()
        if key.startswith((f"{architecture}.", "tokenizer."))
    }
    tensors = {tensor.name: (tensor.data.copy(), tensor.tensor_type) for tensor in reader.tensors}
    edit(keys, tensors)
    write_file(target, architecture, keys, tensors)
    return target


def join_latent_projections(keys, tensors):
    """Makes a deepseek2 file as the converter wrote it before it split attn_kv_b."""
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        keys[key] = keys.pop(f"{key}_mla")
    keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]
    # Without this, llama.cpp knows a model without the rank only by its count of layers.
    keys["deepseek2.attention.q_lora_rank"] = 0
    for name in [name for name in tensors if "attn_k_b" in name]:
        (key_heads, kind), (value_heads, _) = tensors.pop(name), tensors.pop(name.replace("k_b", "v_b"))
        heads = np.concatenate([key_heads.swapaxes(1, 2), value_heads], axis=1)
        tensors[name.replace("k_b", "kv_b")] = heads.reshape(-1, heads.shape[2]), kind


def save_model(name, folder):
    torch.manual_seed(0)
    model = made_model(*MODELS[name]).eval().requires_grad_(False)
    for key, values in model.state_dict().items():
        if not values.is_floating_point():
            continue
        if values.ndim == 1:
            values += 0.3 * torch.randn_like(values)
        elif "visual" not in key:
            values.normal_(std=max(values.shape[1:]) ** -0.5)
    model.save_pretrained(folder)
    if name == "qwen3vlmoe":
        transpose_experts(folder / "model.safetensors")
    if name == "qwen4exp":
        name_layers_as_published(folder / "config.json")
    (folder / "vocabulary.json").write_text(json.dumps(byte_level_vocabulary()))
    # Gemma's converter counts its entries.
    counted = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(counted))
    return model
