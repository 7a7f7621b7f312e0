"""gatefuse for PyTorch: custom ops, modules with packed weights, whole models and expert parallelism.

The operators here are those of `gatefuse`. They call the kernels directly in eager mode, and become the
custom ops of `torch.ops.gatefuse` under torch.compile, torch.export and any other tracing.
"""

from gatefuse import _extras

_extras.require("gatefuse.torch", "torch")

from gatefuse._matmul import dequantize, gather_rows, linear, transposed_matmul
from gatefuse._moe import combine, expert_gate_up, expert_matmul, moe_experts, route
from gatefuse._recurrence import causal_conv, gated_delta
from gatefuse._sampling import accept_drafts, sample
from gatefuse._sparse import select_blocks, sparse_attention
from gatefuse._torch_ops.custom_ops import fused_moe
from gatefuse._transformer import (
    attention,
    cached_attention,
    gated_activation,
    hadamard,
    kv_append,
    latent_attention,
    qk_norm_rope,
    residual_norm,
    split_qkv,
    stream_norm,
)
from gatefuse.torch._model import load_gguf
from gatefuse.torch._modules import PackedEmbedding, PackedExperts, PackedLinear, PackedMoE
from gatefuse.torch._parallel import ExpertParallelMoE
from gatefuse.torch._tuners import guard_tuners as _guard_tuners

_guard_tuners()

__all__ = [
    "ExpertParallelMoE",
    "PackedEmbedding",
    "PackedExperts",
    "PackedLinear",
    "PackedMoE",
    "accept_drafts",
    "attention",
    "cached_attention",
    "causal_conv",
    "combine",
    "dequantize",
    "expert_gate_up",
    "expert_matmul",
    "fused_moe",
    "gated_activation",
    "gated_delta",
    "gather_rows",
    "hadamard",
    "kv_append",
    "latent_attention",
    "linear",
    "load_gguf",
    "moe_experts",
    "qk_norm_rope",
    "residual_norm",
    "route",
    "sample",
    "select_blocks",
    "sparse_attention",
    "split_qkv",
    "stream_norm",
    "transposed_matmul",
]
