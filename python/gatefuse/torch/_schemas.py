"""The signatures of the custom ops, and the shapes of their results.

They are the operators' own, apart from what a schema cannot say. Packed weights `w` are a tensor and the
number `w_type`, or None for plain floats. An activation's `constants` are gate_cap, up_cap, limit and alpha.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from gatefuse._call import Arguments
from gatefuse._packed import FORMATS

_OUT = "ScalarType? out_dtype=None"
_ARITHMETIC = f"str precision='fast', bool batch_invariant=False, {_OUT}"
_ACTIVATION = "str activation='swiglu', float[]? constants=None"
_ROUTING = "bool normalize=True, str score='softmax', int groups=1, int top_groups=1, float scale=1.0"
_STATE = "Tensor(a!) state, Tensor starts, Tensor slots, Tensor? lengths=None"
_NORM = "float eps=1e-06, float out_scale=1.0"


def _weights(*names: str) -> str:
    return ", ".join(f"Tensor {name}, int? {name}_type" for name in names)


def _optional(*names: str) -> str:
    return ", ".join(f"Tensor? {name}=None" for name in names)


_BIASES = _optional("gate_bias", "up_bias", "down_bias")
_SHARED = ", ".join(
    f"Tensor? shared_{part}=None, int? shared_{part}_type=None" for part in ("gate", "up", "down")
)

SCHEMAS = {
    "dequantize": f"({_weights('w')}, *, {_OUT}) -> Tensor",
    "gather_rows": f"({_weights('w')}, Tensor ids, *, {_OUT}) -> Tensor",
    "linear": f"(Tensor x, {_weights('w')}, Tensor? bias=None, *, {_ARITHMETIC}) -> Tensor",
    "route": f"(Tensor logits, int top_k, Tensor? bias=None, *, {_ROUTING}) -> (Tensor, Tensor)",
    "expert_matmul": f"(Tensor x, {_weights('w')}, Tensor ids, Tensor? bias=None, "
    f"*, {_ARITHMETIC}) -> Tensor",
    "expert_gate_up": f"(Tensor x, {_weights('gate', 'up')}, Tensor ids, "
    f"{_optional('gate_bias', 'up_bias')}, *, {_ACTIVATION}, {_ARITHMETIC}) -> Tensor",
    "combine": f"(Tensor slots, Tensor weights, {_optional('shared', 'shared_gate')}, *, {_OUT}) -> Tensor",
    "moe_experts": f"(Tensor x, {_weights('gate', 'up', 'down')}, Tensor ids, Tensor weights, {_BIASES}, "
    f"*, {_ACTIVATION}, int first_expert=0, {_ARITHMETIC}) -> Tensor",
    "moe_layer": f"(Tensor x, {_weights('router', 'gate', 'up', 'down')}, int top_k, "
    f"{_optional('bias', 'router_bias')}, {_BIASES}, {_SHARED}, {_optional('shared_router', 'norm_weight')}, "
    f"*, {_ROUTING}, {_ACTIVATION}, int first_expert=0, float eps=1e-06, float residual_scale=1.0, "
    f"{_ARITHMETIC}) -> Tensor",
    "fused_moe": "(Tensor x, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, int qweight_type, "
    "int qweight_type2, str activation='silu') -> Tensor",
    # residual_norm without y, which changes nothing.
    "norm": f"(Tensor x, {_optional('weight', 'rows', 'scale', 'shift')}, *, {_NORM}, {_OUT}) -> Tensor",
    # Without `norm`, the result has no rows.
    "residual_norm": "(Tensor(a!) x, Tensor y, "
    f"{_optional('weight', 'rows', 'gate', 'scale', 'shift', 'bias', 'layer_scale')}, "
    f"*, bool norm=True, {_NORM}, {_OUT}) -> Tensor",
    "qk_norm_rope": "(Tensor(a!) q, Tensor(b!) k, Tensor? cos, Tensor? sin, Tensor(c!)? v=None, "
    f"{_optional('q_weight', 'k_weight', 'q_bias', 'k_bias', 'v_bias', 'positions')}, *, bool norm=True, "
    "float eps=1e-06, float q_scale=1.0, float bias_scale=1.0, bool interleaved=False) -> ()",
    "gated_activation": f"(Tensor gate, Tensor up, {_optional('gate_bias', 'up_bias')}, "
    f"*, str kind='swiglu', float[]? constants=None, float out_scale=1.0, {_OUT}) -> Tensor",
    "split_qkv": "(Tensor qkv, SymInt q_width, SymInt k_width, SymInt v_width) -> (Tensor, Tensor, Tensor)",
    "attention": "(Tensor q, Tensor k, Tensor v, *, bool causal=False, float? scale=None, "
    f"float out_scale=1.0, bool batch_invariant=False, {_OUT}) -> Tensor",
    "kv_append": "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, "
    "Tensor positions) -> ()",
    "cached_attention": "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor query_starts, Tensor key_lengths, "
    "Tensor slots, Tensor? sinks=None, *, float? scale=None, int? window=None, bool batch_invariant=False, "
    f"{_OUT}) -> Tensor",
    "causal_conv": f"(Tensor x, Tensor weight, {_STATE}, *, bool silu=False, {_OUT}) -> Tensor",
    "gated_delta": "(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor decay_bias, Tensor decay_scale, "
    f"Tensor strength, {_STATE}, *, bool tiled_heads=False, float eps=1e-06, {_OUT}) -> Tensor",
}

ARGUMENT_NAMES = {
    name: tuple(re.findall(r"\S (\w+)(?=[=,]|\) ->)", schema)) for name, schema in SCHEMAS.items()
}
WRITTEN_NAMES = {name: tuple(re.findall(r"!\)\?? (\w+)", schema)) for name, schema in SCHEMAS.items()}


def _result(given: Arguments, like: str, *shape: int, dtype: torch.dtype | None = None) -> Any:
    return given[like].new_empty(shape or given[like].shape, dtype=given.get("out_dtype") or dtype)


def _decoded(given: Arguments, *leading: int) -> Any:
    columns = given["w"].shape[-1]
    if given["w"].dtype == torch.uint8:
        format = FORMATS[given["w_type"]]
        columns = columns // format.block_bytes * format.block_values
    return _result(given, "w", *leading, columns, dtype=torch.float32)


RESULTS: dict[str, Callable[[Arguments], Any]] = {
    "dequantize": lambda given: _decoded(given, *given["w"].shape[:-1]),
    "gather_rows": lambda given: _decoded(given, given["ids"].shape[0]),
    "linear": lambda given: _result(given, "x", given["x"].shape[0], given["w"].shape[0]),
    "route": lambda given: tuple(
        _result(given, "logits", given["logits"].shape[0], given["top_k"], dtype=dtype)
        for dtype in (torch.int32, torch.float32)
    ),
    "expert_matmul": lambda given: _result(given, "x", *given["ids"].shape, given["w"].shape[1]),
    "expert_gate_up": lambda given: _result(given, "x", *given["ids"].shape, given["gate"].shape[1]),
    "combine": lambda given: _result(given, "slots", given["slots"].shape[0], given["slots"].shape[2]),
    "moe_experts": lambda given: _result(given, "x"),
    "moe_layer": lambda given: _result(given, "x"),
    "fused_moe": lambda given: _result(given, "x"),
    "norm": lambda given: _result(given, "x"),
    "residual_norm": lambda given: (
        _result(given, "x") if given.get("norm", True) else _result(given, "x", 0, given["x"].shape[1])
    ),
    "qk_norm_rope": lambda given: None,
    "gated_activation": lambda given: _result(given, "gate"),
    "split_qkv": lambda given: tuple(
        _result(given, "qkv", given["qkv"].shape[0], given[f"{part}_width"]) for part in "qkv"
    ),
    "attention": lambda given: _result(given, "q"),
    "kv_append": lambda given: None,
    "causal_conv": lambda given: _result(given, "x"),
    "gated_delta": lambda given: _result(given, "v"),
    "cached_attention": lambda given: _result(given, "q"),
}
