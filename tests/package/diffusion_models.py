"""Small seeded diffusion transformers: each as a GGUF file, and as diffusers' own on the decoded weights."""

import re
from dataclasses import dataclass, field

import diffusers
import gguf
import numpy as np
import tokenizers
import torch
import transformers
from diffusers.modular_pipelines import SequentialPipelineBlocks
from model_files import Type, random_weights
from whole_models import write_file

HEADS = {"num_attention_heads": 4, "attention_head_dim": 64}
MINIMAX = HEADS | {
    "hidden_size": 256,
    "num_layers": 2,
    "num_refiner_layers": 1,
    "ffn_dim": 512,
    "in_channels": 8,
    "text_dim": 64,
    "freq_dim": 32,
    "time_embed_hidden_dim": 64,
    "time_embed_dim": 96,
    "rope_freq_dim": 8,
}
AXES = {"in_channels": 16, "joint_attention_dim": 64, "axes_dims_rope": (16, 24, 24), "num_layers": 1}


def minimax_inputs(image):
    tags = torch.tensor([1] * 5 + [0] * 12 + ([] if image else [2] * 3))
    rows = {tag: (tags == tag).nonzero()[:, 0] for tag in range(3)}
    common = {
        "hidden_states": torch.randn(2, 12, 32),
        "encoder_hidden_states": torch.randn(2, 5, 64),
        "timestep": torch.tensor([0.2, 0.9]),
        "timestep_indices": torch.arange(len(tags)) % 2,
        "token_tags": tags,
        "position_ids": torch.randint(9, (len(tags), 3)),
        "text_indices": rows[1],
    }
    if image:
        return common | {"image_indices": rows[0], "pdd_step_index": 1}
    return common | {
        "audio_hidden_states": torch.randn(2, 3, 32),
        "video_indices": rows[0],
        "audio_indices": rows[2],
    }


def text_and_image(*shape):
    return {
        "hidden_states": torch.randn(shape),
        "encoder_hidden_states": torch.randn(1, 5, 64),
        "timestep": torch.tensor([0.5]),
    }


def flux_inputs():
    places = {"img_ids": torch.randint(4, (12, 3)).float(), "txt_ids": torch.zeros(5, 3)}
    return text_and_image(1, 12, 16) | places | {"pooled_projections": torch.randn(1, 32)}


def as_minimax_publishes(tensors):
    """Q, K and V are one matrix, and the gate comes before the value."""
    for name in [name for name in tensors if ".to_q." in name]:
        parts = [tensors.pop(name.replace("to_q", part)) for part in ("to_q", "to_k", "to_v")]
        tensors[name.replace("to_q", "qkv_proj")] = np.concatenate([part[0] for part in parts]), parts[0][1]
    for name in [name for name in tensors if "ff.net.0" in name]:
        data, kind = tensors[name]
        tensors[name] = np.roll(data, len(data) // 2, axis=0), kind


def as_flux_publishes(tensors):
    """The projections of one input are one matrix, and the last shift comes before its scale."""
    own = ("attn.to_q", "attn.to_k", "attn.to_v")
    for block, joined, parts in (
        ("transformer_blocks.0", "img_attn.qkv", own),
        ("transformer_blocks.0", "txt_attn.qkv", [f"attn.add_{part}_proj" for part in "qkv"]),
        ("single_transformer_blocks.0", "linear1", (*own, "proj_mlp")),
    ):
        for end in ("weight", "bias"):
            data, kinds = zip(*(tensors.pop(f"{block}.{part}.{end}") for part in parts), strict=True)
            tensors[f"{block}.{joined}.{end}"] = np.concatenate(data), kinds[0]
    for name in ("norm_out.linear.weight", "norm_out.linear.bias"):
        data, kind = tensors[name]
        tensors[name] = np.roll(data, len(data) // 2, axis=0), kind


@dataclass
class Kind:
    model: str
    settings: dict
    inputs: object
    names: dict = field(default_factory=dict)  # patterns, and what the published file has in their place
    rearrange: object = lambda tensors: None


MINIMAX_NAMES = {
    "^transformer_blocks|refiner_blocks": "blocks",
    "to_out.0": "out_proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
    "attn.norm_(.)": r"attn.\1_norm",
    "^context_embedder": "condition_proj",
    "^norm_out.linear": "final_layer.adaln_proj.linear",
}
FLUX_NAMES = {
    "^transformer_blocks": "double_blocks",
    "^single_transformer_blocks": "single_blocks",
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.text_embedder": "vector_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "^context_embedder": "txt_in",
    "^x_embedder": "img_in",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    r"norm\.linear": "modulation.lin",
    r"(single_blocks\.0)\.attn": r"\1.norm",
    r"\.attn\.norm_added_": ".txt_attn.norm.norm_",
    r"\.attn\.norm_": ".img_attn.norm.norm_",
    "norm_q.weight": "query_norm.scale",
    "norm_k.weight": "key_norm.scale",
    r"ff\.net\.(.)(\.proj)?": r"img_mlp.\1",
    r"ff_context\.net\.(.)(\.proj)?": r"txt_mlp.\1",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "^proj_out": "final_layer.linear",
    "proj_out": "linear2",
    "^norm_out.linear": "final_layer.adaLN_modulation.1",
}
WAN_NAMES = {
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])\.": r"\1.",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    r"\.norm2": ".norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "^proj_out": "head.head",
    "^": "model.diffusion_model.",
}
KINDS = {
    "minimax": Kind(
        "MiniMaxH3Transformer3DModel",
        MINIMAX,
        lambda: minimax_inputs(False),
        MINIMAX_NAMES,
        as_minimax_publishes,
    ),
    "minimax image": Kind("MiniMaxH3ImageTransformer2DModel", MINIMAX, lambda: minimax_inputs(True)),
    "flux": Kind(
        "FluxTransformer2DModel",
        HEADS | AXES | {"num_single_layers": 1, "pooled_projection_dim": 32},
        flux_inputs,
    ),
    "qwen_image": Kind(
        "QwenImageTransformer2DModel",
        HEADS | AXES | {"out_channels": 4},
        lambda: text_and_image(1, 12, 16) | {"img_shapes": [[(1, 3, 4)]]},
    ),
    "wan": Kind(
        "WanTransformer3DModel",
        HEADS
        | {
            "in_channels": 4,
            "out_channels": 4,
            "text_dim": 64,
            "freq_dim": 32,
            "ffn_dim": 512,
            "num_layers": 1,
        },
        lambda: text_and_image(1, 4, 2, 4, 6),
        WAN_NAMES,
    ),
}


def with_names(tensors, names):
    for pattern, published in names.items():
        tensors = {re.sub(pattern, published, key): value for key, value in tensors.items()}
    return tensors


def write_transformer(folder, name, edit=None):
    """Writes `model.gguf` and `transformer/config.json`, and gives the dense model."""
    kind, rng, tensors = KINDS[name], np.random.default_rng(0), {}
    dense = getattr(diffusers, kind.model)(**kind.settings).eval().requires_grad_(False)
    for key, parameter in dense.named_parameters():
        shape = tuple(parameter.shape)
        packed = "Q8_0" if shape[-1] % 256 else "Q6_K" if "to_out" in key else "Q4_K"
        stored = Type[packed if len(shape) == 2 and shape[-1] % 32 == 0 else "F32"]
        data = random_weights(rng, stored.name, shape, shape[-1] ** -0.5 if len(shape) == 2 else 0.2)
        data += len(shape) == 1 and key.endswith("weight")
        parameter.copy_(torch.from_numpy(gguf.dequantize(data, stored)))
        tensors[key] = data, stored
    kind.rearrange(tensors)
    tensors = with_names(tensors, kind.names)
    if edit:
        edit(tensors)
    write_file(folder / "model.gguf", name, {}, tensors)
    dense.save_config(folder / "transformer")
    return dense


def write_published_flux(folder):
    """Gives the settings, and the same tensors under the publisher's names and under diffusers' own.

    diffusers cuts the publisher's matrices at FLUX's real width. A dense model of that width is too large for
    a quick test, so the rows are drawn from a few.
    """
    settings = KINDS["flux"].settings | {"num_attention_heads": 48, "guidance_embeds": True}
    with torch.device("meta"):
        shapes = diffusers.FluxTransformer2DModel(**settings).state_dict()
    rng, tensors = np.random.default_rng(0), {}
    for key, (rows, *columns) in ((key, value.shape) for key, value in shapes.items()):
        if columns:
            stored = Type.Q4_K if columns[0] % 256 == 0 else Type.F32
            few = random_weights(rng, stored.name, (16, *columns), columns[0] ** -0.5)
            tensors[key] = few[rng.integers(16, size=rows)], stored
        else:
            tensors[key] = rng.standard_normal(rows, np.float32), Type.F32
    published = dict(tensors)
    as_flux_publishes(published)
    write_file(folder / "model.gguf", "flux", {}, with_names(published, FLUX_NAMES))
    return settings | {"_class_name": "FluxTransformer2DModel"}, tensors


def minimax_pipeline(name, transformer):
    """diffusers' own steps from the embedded prompt on. The clip is decoded without its sound."""
    sizes = {"latent_channels": 8, "latents_mean": [0.0] * 8, "latents_std": [1.0] * 8}
    sizes |= {"block_out_channels": [4] * 6, "layers_per_block": 1, "norm_num_groups": 1}
    sizes |= {"decoder_num_layers": 1, "decoder_num_attention_heads": 1}
    parts = {
        "transformer": transformer,
        "scheduler": diffusers.MiniMaxH3Scheduler(shift_provided_sigmas=False),
    }
    options = {"prompt_embeds": torch.randn(1, 5, 64), "text_token_tags": torch.ones(5, dtype=torch.long)}
    options |= {"height": 32, "width": 32, "output_type": "np"}
    if name == "minimax":
        steps = diffusers.MiniMaxH3Blocks().sub_blocks
        decode, output = steps["decode"].sub_blocks["video"], "videos"
        parts["vae"] = diffusers.AutoencoderKLMiniMaxH3(**sizes)
        parts["audio_scheduler"] = diffusers.MiniMaxH3Scheduler()
        options["num_inference_steps"] = 3
    else:
        steps = diffusers.MiniMaxH3ImageBlocks().sub_blocks
        decode, output = steps["decode"], "images"
        parts["vae"] = diffusers.AutoencoderKLMiniMaxH3Image(**sizes)
        options["min_generation_area"] = 1024
    blocks = SequentialPipelineBlocks.from_blocks_dict({"denoise": steps["denoise"], "decode": decode})
    pipeline = blocks.init_pipeline()
    pipeline.update_components(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, lambda: pipeline(**options, generator=torch.Generator().manual_seed(0), output=output)


def pipeline_of(name, transformer):
    """With a seeded decoder, and with prompts that are embedded already."""
    torch.manual_seed(0)
    if name.startswith("minimax"):
        return minimax_pipeline(name, transformer)
    parts = {"transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    parts |= {"text_encoder": None, "tokenizer": None}
    options = {"prompt_embeds": torch.randn(1, 5, 64), "height": 32, "width": 32, "num_inference_steps": 2}
    video = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    video |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    if name == "flux":
        vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1, shift_factor=0.1)
        pipeline = diffusers.FluxPipeline(vae=vae, text_encoder_2=None, tokenizer_2=None, **parts)
        options |= {"pooled_prompt_embeds": torch.randn(1, 32), "height": 8, "width": 8}
    elif name == "wan":
        pipeline = diffusers.WanPipeline(vae=diffusers.AutoencoderKLWan(**video), **parts)
        options |= {"num_frames": 5, "guidance_scale": 1.0}
    else:
        pipeline = diffusers.QwenImagePipeline(vae=diffusers.AutoencoderKLQwenImage(**video), **parts)
    pipeline.set_progress_bar_config(disable=True)

    def draw(device="cpu"):
        """A pipeline does not move embeddings that it is given."""
        moved = {key: value.to(device) if torch.is_tensor(value) else value for key, value in options.items()}
        return pipeline(**moved, generator=torch.Generator().manual_seed(0), output_type="np")[0]

    return pipeline, draw


def random_lora(name):
    if name == "minimax":  # with the publisher's names
        shapes = {"attn.qkv_proj": (768, 256), "mlp.fc1": (1024, 256), "adaln_proj.linear": (4608, 96)}
        return {
            f"diffusion_model.blocks.0.{target}.lora_{side}.weight": torch.randn(shape) / 8
            for target, (rows, columns) in shapes.items()
            for side, shape in (("A", (4, columns)), ("B", (rows, 4)))
        }
    target = "blocks.0.attn1.to_q" if name == "wan" else "transformer_blocks.0.attn.to_v"
    return {
        f"transformer.{target}.lora_{side}.weight": torch.randn(shape) / 4
        for side, shape in (("A", (4, 256)), ("B", (256, 4)))
    }


def write_flux_folder(folder):
    """A whole pipeline but for its transformer's weights. Gives the GGUF file of those."""
    folder.mkdir()
    dense, sizes = write_transformer(folder, "flux"), {"vocab_size": 2, "num_hidden_layers": 1}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="?", model_max_length=8)
    clip = transformers.CLIPTextConfig(hidden_size=32, intermediate_size=8, **sizes)
    diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[2] * 4,
            norm_num_groups=1,
            shift_factor=0.1,
        ),
        transformers.CLIPTextModel(clip),
        tokenizer,
        transformers.T5EncoderModel(transformers.T5Config(d_model=64, d_ff=8, num_heads=1, **sizes)),
        tokenizer,
        dense,
    ).save_pretrained(folder)
    (folder / "transformer/diffusion_pytorch_model.safetensors").unlink()
    return folder / "model.gguf"
