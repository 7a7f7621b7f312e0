"""The blocks of MiniMax-H3 and its image model, on the fused operators.

They keep their classes and their modules, which diffusers and PEFT find by name. Only `forward` changes.
"""

from types import MethodType
from typing import Any

import torch
from torch import nn

from gatefuse._transformer import attention, gated_activation, qk_norm_rope, residual_norm
from gatefuse.diffusers._projections import is_untouched, project

_FAMILIES = ("MiniMaxH3", "MiniMaxH3Image")
_PROCESSORS = tuple(f"{family}AttnProcessor" for family in _FAMILIES)

Rotation = tuple[torch.Tensor, torch.Tensor]


def _is_fusable(block: Any, *inputs: torch.Tensor) -> bool:
    """Otherwise diffusers' own code runs, on the packed layers: to train, or for a part that was changed."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *block.parameters())):
        return False
    own = block.attn
    bypassed = (own, own.norm_q, own.norm_k, block.norm1, block.norm2, block.ff, block.ff.net[0])
    return (
        type(own.processor).__name__ in _PROCESSORS
        and own.processor._attention_backend is None
        and own.processor._parallel_config is None
        and not own.fused_projections
        and all(is_untouched(module) for module in bypassed)
    )


def _norm(layer: nn.RMSNorm) -> dict[str, Any]:
    return {"weight": layer.weight, "eps": layer.eps}


def _attend(own: Any, x: torch.Tensor, batch: int, rotation: Rotation | None) -> torch.Tensor:
    parts = project(x, own.to_q, own.to_k, own.to_v)
    q, k, v = (part.view(batch, -1, own.heads, own.head_dim) for part in parts)
    # The tables hold each angle twice.
    cos, sin = (
        (None, None) if rotation is None else (table[:, : table.shape[1] // 2].float() for table in rotation)
    )
    qk_norm_rope(q, k, cos, sin, q_weight=own.norm_q.weight, k_weight=own.norm_k.weight, eps=own.norm_q.eps)
    return project(attention(q, k, v).view(len(x), -1), own.to_out[0])[0]


def _feed_forward(network: Any, x: torch.Tensor) -> torch.Tensor:
    up, gate = project(x, network.net[0].proj)[0].chunk(2, dim=1)
    return project(gated_activation(gate, up), network.net[2])[0]


def _own_rows(hidden_states: torch.Tensor) -> torch.Tensor:
    """A copy, since the residuals are added in place."""
    return hidden_states.clone(memory_format=torch.contiguous_format).flatten(0, 1)


def _block(
    block: Any,
    hidden_states: torch.Tensor,
    temb: torch.Tensor,
    adaln_indices: torch.Tensor,
    rotary_emb: Rotation,
    attention_mask: torch.Tensor | None = None,
) -> Any:
    if attention_mask is not None or not _is_fusable(block, hidden_states, temb):
        return type(block).forward(block, hidden_states, temb, adaln_indices, rotary_emb, attention_mask)
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = block.adaln_proj(temb)
    x, batch = _own_rows(hidden_states), len(hidden_states)
    rows = adaln_indices.contiguous() if batch == 1 else adaln_indices.repeat(batch)
    normed = residual_norm(x, rows=rows, scale=scale, shift=shift, **_norm(block.norm1))
    attended = _attend(block.attn, normed, batch, rotary_emb)
    normed = residual_norm(
        x, attended, rows=rows, gate=gate, scale=mlp_scale, shift=mlp_shift, **_norm(block.norm2)
    )
    residual_norm(x, _feed_forward(block.ff, normed), rows=rows, gate=mlp_gate, norm=False)
    return x.view(hidden_states.shape)


def _refiner_block(block: Any, hidden_states: torch.Tensor) -> Any:
    if not _is_fusable(block, hidden_states):
        return type(block).forward(block, hidden_states)
    x = _own_rows(hidden_states)
    attended = _attend(block.attn, residual_norm(x, **_norm(block.norm1)), len(hidden_states), None)
    residual_norm(x, _feed_forward(block.ff, residual_norm(x, attended, **_norm(block.norm2))), norm=False)
    return x.view(hidden_states.shape)


_FORWARDS = {
    family + kind: forward
    for family in _FAMILIES
    for kind, forward in (("TransformerBlock", _block), ("TokenRefinerBlock", _refiner_block))
}


def fuse_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if forward := _FORWARDS.get(type(module).__name__):
            module.forward = MethodType(forward, module)
