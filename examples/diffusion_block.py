"""One block of a diffusion transformer in the style of MiniMax-H3, on packed weights.

    python examples/diffusion_block.py [--device cuda]

The same function runs eagerly, under torch.compile and in a CUDA graph.
"""

import argparse
from dataclasses import dataclass

import torch

import gatefuse


@dataclass
class Weights:
    qkv: gatefuse.Packed  # [Q | K | V]
    attention_out: gatefuse.Packed
    mlp_in: gatefuse.Packed  # [gate | up]
    mlp_out: gatefuse.Packed
    attention_norm: torch.Tensor
    mlp_norm: torch.Tensor
    q_norm: torch.Tensor
    k_norm: torch.Tensor


@dataclass
class Conditions:
    modulation: torch.Tensor  # [R, 6, hidden]: shift, scale and gate of the attention, then of the MLP
    rows: torch.Tensor  # each token's row of it
    cos: torch.Tensor
    sin: torch.Tensor


def block(x: torch.Tensor, weights: Weights, given: Conditions) -> torch.Tensor:
    """Updates x [T, hidden] in place."""
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = given.modulation.unbind(1)
    rows = given.rows
    normed = gatefuse.residual_norm(x, weight=weights.attention_norm, rows=rows, scale=scale, shift=shift)

    # q, k and v stay in the panel that the projection wrote.
    panel = gatefuse.linear(normed, weights.qkv)
    q, k, v = panel.view(1, len(x), 3, -1, len(weights.q_norm)).unbind(2)
    gatefuse.qk_norm_rope(q, k, given.cos, given.sin, q_weight=weights.q_norm, k_weight=weights.k_norm)
    attended = gatefuse.linear(gatefuse.attention(q, k, v).view(len(x), -1), weights.attention_out)

    # One pass adds the gated attention to x, and makes the MLP's input.
    normed = gatefuse.residual_norm(
        x, attended, gate=gate, weight=weights.mlp_norm, rows=rows, scale=mlp_scale, shift=mlp_shift
    )
    gated = gatefuse.gated_activation(*gatefuse.linear(normed, weights.mlp_in).chunk(2, dim=1))
    gatefuse.residual_norm(x, gatefuse.linear(gated, weights.mlp_out), gate=mlp_gate, rows=rows, norm=False)
    return x


def random_q4_k(*shape: int, device: str) -> gatefuse.Packed:
    """Random codes, under scales that centre them and keep a product's size near its input's."""
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 256, 144), dtype=torch.uint8, device=device)
    scale = shape[-1] ** -0.5 / 260
    blocks[..., :4] = torch.tensor([scale, 7.5 * scale], dtype=torch.float16, device=device).view(torch.uint8)
    return gatefuse.packed(blocks.flatten(-2), "Q4_K")


def random_block(
    tokens: int, hidden: int, heads: int, ffn: int, device: str, dtype: torch.dtype
) -> tuple[torch.Tensor, Weights, Conditions]:
    size, pairs, table_rows = 128, 48, 3
    shapes = (3 * heads * size, hidden), (hidden, heads * size), (2 * ffn, hidden), (hidden, ffn)
    qkv, attention_out, mlp_in, mlp_out = (random_q4_k(*shape, device=device) for shape in shapes)
    norms = (
        1 + torch.randn(width, device=device, dtype=dtype) / 10 for width in (hidden, hidden, size, size)
    )
    angles = torch.randn(tokens, pairs, device=device)
    conditions = Conditions(
        torch.randn(table_rows, 6, hidden, device=device, dtype=dtype) / 2,
        torch.arange(tokens, device=device) * table_rows // tokens,
        angles.cos(),
        angles.sin(),
    )
    x = torch.randn(tokens, hidden, device=device, dtype=dtype)
    return x, Weights(qkv, attention_out, mlp_in, mlp_out, *norms), conditions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    x, weights, conditions = random_block(64, 512, 4, 1024, parser.parse_args().device, torch.bfloat16)
    update = block(x.clone(), weights, conditions) - x
    print(f"{list(x.shape)} on {x.device}: the update's standard deviation is {update.std():.2f}")


if __name__ == "__main__":
    main()
