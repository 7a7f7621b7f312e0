"""Fused kernels for GGUF-quantized Mixture-of-Experts layers, and the transformer stack around them.

The operators take NumPy arrays and any DLPack array without a copy, and give the kind of array that came in.
`gatefuse.torch` adds PyTorch modules, and loads whole models for transformers. `gatefuse.llm` generates text.
"""

from gatefuse._array import Array
from gatefuse._devices import devices, set_threads, to_device
from gatefuse._gguf import GGUFFile, open_gguf
from gatefuse._matmul import dequantize, gather_rows, linear, transposed_matmul
from gatefuse._moe import combine, expert_gate_up, expert_matmul, moe_experts, route
from gatefuse._moe_layer import MoE
from gatefuse._native import VERSION as _VERSION
from gatefuse._native import UnsupportedError
from gatefuse._options import Activation, Routing
from gatefuse._packed import Packed, packed
from gatefuse._recurrence import causal_conv, gated_delta
from gatefuse._sampling import accept_drafts, sample
from gatefuse._sparse import select_blocks, sparse_attention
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

__version__: str = _VERSION

__all__ = [
    "Activation",
    "Array",
    "GGUFFile",
    "MoE",
    "Packed",
    "Routing",
    "UnsupportedError",
    "accept_drafts",
    "attention",
    "cached_attention",
    "causal_conv",
    "combine",
    "dequantize",
    "devices",
    "expert_gate_up",
    "expert_matmul",
    "gated_activation",
    "gated_delta",
    "gather_rows",
    "hadamard",
    "kv_append",
    "latent_attention",
    "linear",
    "moe_experts",
    "open_gguf",
    "packed",
    "qk_norm_rope",
    "residual_norm",
    "route",
    "sample",
    "select_blocks",
    "set_threads",
    "sparse_attention",
    "split_qkv",
    "stream_norm",
    "to_device",
    "transposed_matmul",
]
