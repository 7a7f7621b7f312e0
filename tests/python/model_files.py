"""Small GGUF files of every architecture, written with PyPI's `gguf`."""

from dataclasses import dataclass, field

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
HIDDEN = 256
EXPERTS = 8

# Where a block holds its f16 scales. PyPI's gguf cannot quantize to these, so their codes are random.
K_SCALES = {
    Type.Q2_K: (80, 82),
    Type.Q3_K: (108,),
    Type.Q4_K: (0, 2),
    Type.Q5_K: (0, 2),
    Type.Q6_K: (208,),
    Type.IQ2_XXS: (0,),
    Type.IQ4_NL: (0,),
    Type.IQ4_XS: (0,),
}


def random_weights(rng, name, shape, deviation):
    kind = Type[name]
    if kind == Type.Q8_K:  # the type that gatefuse refuses, and that PyPI's gguf cannot decode
        return np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    if kind not in K_SCALES:
        return gguf.quantize(deviation * rng.standard_normal(shape, dtype=np.float32), kind)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (np.prod(shape) // block_values, block_bytes), dtype=np.uint8)

    def set_scales(scale):
        # The second scale is that of the offsets, which then centre the codes.
        for offset, factor in zip(
            K_SCALES[kind], (1, {Type.Q2_K: 1.5, Type.Q5_K: 15.5}.get(kind, 7.5)), strict=False
        ):
            blocks[:, offset : offset + 2] = np.array([scale * factor], np.float16).view(np.uint8)

    set_scales(1)
    set_scales(deviation / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(*shape[:-1], -1)


@dataclass
class Recipe:
    architecture: str
    types: tuple[str, str, str] = ("Q4_K", "Q4_K", "Q6_K")  # gate, up, down
    ffn: int = 256
    norm: str = "ffn_norm"
    shared: int = 0
    shared_gate: bool = False
    selection_bias: bool = False
    biases: bool = False
    merged: bool = False
    scales: bool = False
    gain: float = 1  # the spread of the gate and up products
    layers: int = 2
    keys: dict = field(default_factory=dict)


def sigmoid_keys(**more):
    return {"expert_gating_func": 2, "expert_weights_norm": True, "leading_dense_block_count": 1, **more}


RECIPES = {
    "qwen3moe": Recipe("qwen3moe"),
    "qwen35moe": Recipe("qwen35moe", norm="post_attention_norm", shared=512, shared_gate=True, merged=True),
    "qwen2moe": Recipe("qwen2moe", ("Q4_K", "Q4_K", "Q5_0"), ffn=288, shared=352, shared_gate=True),
    "llama": Recipe("llama", ("Q5_K", "Q5_K", "Q8_0")),
    "low-bit": Recipe("qwen3moe", ("Q2_K", "Q3_K", "IQ4_XS")),
    "low-bit-short-rows": Recipe("qwen3moe", ("Q4_0", "Q4_1", "IQ4_NL"), ffn=288),
    "five-bit-short-rows": Recipe("qwen3moe", ("Q5_K", "Q5_K", "Q5_1"), ffn=288),
    "olmoe": Recipe("olmoe", ("F16", "BF16", "F32")),
    "granitemoe": Recipe("granitemoe", ("Q4_K", "Q6_K", "Q4_K"), keys={"residual_scale": 0.22}),
    "gpt-oss": Recipe("gpt-oss", ("MXFP4",) * 3, ffn=288, norm="post_attention_norm", biases=True, gain=5),
    "deepseek-v2": Recipe("deepseek2", shared=256, keys={"expert_weights_scale": 16.0}),
    "deepseek-v3": Recipe(
        "deepseek2",
        shared=256,
        selection_bias=True,
        keys=sigmoid_keys(expert_weights_scale=2.5, expert_group_count=4, expert_group_used_count=2),
    ),
    "glm4moe": Recipe(
        "glm4moe",
        ("Q4_K", "Q4_K", "Q8_0"),
        ffn=288,
        norm="post_attention_norm",
        shared=288,
        selection_bias=True,
        layers=3,
        keys=sigmoid_keys(nextn_predict_layers=1),
    ),
}


def layer_tensors(recipe, dense):
    """Each tensor's name, type, shape and standard deviation."""
    gate, up, down = recipe.types
    ffn, spread = recipe.ffn, recipe.gain * HIDDEN**-0.5

    def expert(suffix, leading, size):
        yield f"ffn_gate{suffix}.weight", gate, (*leading, size, HIDDEN), spread
        yield f"ffn_up{suffix}.weight", up, (*leading, size, HIDDEN), spread

    yield f"{recipe.norm}.weight", "F32", (HIDDEN,), 1
    if dense:
        yield from expert("", (), ffn)
        yield "ffn_down.weight", down, (HIDDEN, ffn), spread
        return
    yield "ffn_gate_inp.weight", "F32", (EXPERTS, HIDDEN), HIDDEN**-0.5
    if recipe.merged:
        yield "ffn_gate_up_exps.weight", gate, (EXPERTS, 2 * ffn, HIDDEN), spread
    else:
        yield from expert("_exps", (EXPERTS,), ffn)
    yield "ffn_down_exps.weight", down, (EXPERTS, HIDDEN, ffn), ffn**-0.5
    if recipe.selection_bias:
        yield "exp_probs_b.bias", "F32", (EXPERTS,), 0.2
    if recipe.biases:
        yield "ffn_gate_inp.bias", "F32", (EXPERTS,), 0.5
        for role, size in (("gate", ffn), ("up", ffn), ("down", HIDDEN)):
            yield f"ffn_{role}_exps.bias", "F32", (EXPERTS, size), 2
    if recipe.shared:
        yield from expert("_shexp", (), recipe.shared)
        yield "ffn_down_shexp.weight", down, (HIDDEN, recipe.shared), recipe.shared**-0.5
    if recipe.scales:
        for role in ("gate", "up", "down"):
            yield f"ffn_{role}_exps.scale", "F32", (EXPERTS,), 1
            yield f"ffn_{role}_shexp.scale", "F32", (1,), 1
    if recipe.shared_gate:
        yield "ffn_gate_inp_shexp.weight", "F32", (HIDDEN,), HIDDEN**-0.5


def write_model(path, recipe=RECIPES["qwen3moe"], *, edit=None, omit=(), **writer_options):
    """`edit` gets the writer before the tensors are added. Gives the path of the first part."""
    writer = gguf.GGUFWriter(path, recipe.architecture, **writer_options)
    keys = {
        "block_count": recipe.layers,
        "embedding_length": HIDDEN,
        "expert_count": EXPERTS,
        "expert_used_count": 3,
        "attention.layer_norm_rms_epsilon": 1e-6,
        **recipe.keys,
    }
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        str: writer.add_string,
    }
    for key, value in keys.items():
        if key not in omit:
            adders[type(value)](f"{recipe.architecture}.{key}", value)
    if edit:
        edit(writer)
    rng = np.random.default_rng(1)
    for layer in range(recipe.layers):
        dense = layer < keys.get("leading_dense_block_count", 0)
        for name, kind, shape, deviation in layer_tensors(recipe, dense):
            data = random_weights(rng, kind, shape, deviation)
            if name not in omit:
                writer.add_tensor(f"blk.{layer}.{name}", data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
