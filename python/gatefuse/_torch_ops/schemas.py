"""The signatures of the custom ops, and the shapes of their results.

They follow from the operators' lists of fields. Packed weights or caches `w` are a tensor and the number
`w_type`, or None for plain floats. An activation's `constants` are gate_cap, up_cap, limit and alpha.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from string import ascii_lowercase
from typing import Any, NamedTuple

import torch

from gatefuse import _native
from gatefuse._call import Arguments
from gatefuse._packed import FORMATS

# The parts of a signature, in their order.
_ARRAYS, _COUNTS, _OPTIONAL_ARRAYS, _KEYWORDS = range(4)


class _Parameter(NamedTuple):
    part: int
    type: str
    name: str
    default: str = ""
    written: bool = False


def _parameters(operator: str, without: Iterable[str] = ()) -> Iterator[_Parameter]:
    for name, _, kind, required, written, default in _native.describe_fields(operator):
        if name in without:
            continue
        if kind == "result":
            if name == "out":
                yield _Parameter(_KEYWORDS, "ScalarType?", "out_dtype", "=None")
        elif kind in ("array", "weights", "cache"):
            part, type, absent = (
                (_ARRAYS, "Tensor", "") if required else (_OPTIONAL_ARRAYS, "Tensor?", "=None")
            )
            yield _Parameter(part, type, name, absent, written)
            if kind == "weights":
                yield _Parameter(part, "int?", f"{name}_type", absent)
            elif kind == "cache":
                yield _Parameter(_KEYWORDS, "int?", f"{name}_type", "=None")
        elif kind == "activation":
            yield _Parameter(_KEYWORDS, "str", name, f"={default!r}")
            yield _Parameter(_KEYWORDS, "float[]?", "constants", "=None")
        elif required:
            yield _Parameter(_COUNTS, kind, name)
        elif default is None:
            yield _Parameter(_KEYWORDS, f"{kind}?", name, "=None")
        else:
            # A float32's shortest digits: 1e-06, and not the 9.99999997e-07 that it holds.
            yield _Parameter(
                _KEYWORDS, kind, name, f"={float(f'{default:.7g}') if kind == 'float' else default!r}"
            )


_PARAMETERS = {name: list(_parameters(name)) for name in _native.OPERATORS}
# An op that writes none of its arguments suits PyTorch best, so these two leave such arguments out.
_PARAMETERS["moe_layer"] = list(_parameters("moe_layer", without=("chosen_ids", "chosen_weights")))
_PARAMETERS["norm"] = [
    parameter._replace(written=False)
    for parameter in _parameters("residual_norm", without=("y", "gate", "bias", "layer_scale"))
]
_PARAMETERS["residual_norm"] += [
    _Parameter(_KEYWORDS, "bool", "norm", "=True")
]  # or else a result with no rows
_PARAMETERS["split_qkv"] += [_Parameter(_COUNTS, "SymInt", f"{part}_width") for part in "qkv"]
_PARAMETERS["fused_moe"] = [
    *(_Parameter(_ARRAYS, "Tensor", name) for name in ("x", "w1", "w2", "topk_weights", "topk_ids")),
    *(_Parameter(_COUNTS, "int", name) for name in ("qweight_type", "qweight_type2")),
    _Parameter(_COUNTS, "str", "activation", "='silu'"),
]
for _list in _PARAMETERS.values():
    _list.sort(key=lambda parameter: parameter.part)


def _schema(name: str) -> str:
    aliases = iter(ascii_lowercase)
    texts: list[str] = []
    for part, type, argument, default, written in _PARAMETERS[name]:
        if part == _KEYWORDS and "*" not in texts:
            texts.append("*")
        marked = type.replace("Tensor", f"Tensor({next(aliases)}!)") if written else type
        texts.append(f"{marked} {argument}{default}")
    is_listed = name in _native.OPERATORS
    results = sum(field[2] == "result" for field in _native.describe_fields(name)) if is_listed else 1
    return f"({', '.join(texts)}) -> ({', '.join(['Tensor'] * results)})"


SCHEMAS = {name: _schema(name) for name in _PARAMETERS}
ARGUMENT_NAMES = {name: tuple(one.name for one in listed) for name, listed in _PARAMETERS.items()}
WRITTEN_NAMES = {
    name: tuple(one.name for one in listed if one.written) for name, listed in _PARAMETERS.items()
}


def _result(given: Arguments, like: str, *shape: int, dtype: torch.dtype | None = None) -> Any:
    return given[like].new_empty(shape or given[like].shape, dtype=given.get("out_dtype") or dtype)


def _columns(given: Arguments, name: str) -> Any:
    columns = given[name].shape[-1]
    if given[name].dtype != torch.uint8:
        return columns
    format = FORMATS[given[f"{name}_type"]]
    return columns // format.block_bytes * format.block_values


def _decoded(given: Arguments, *leading: int) -> Any:
    return _result(given, "w", *leading, _columns(given, "w"), dtype=torch.float32)


RESULTS: dict[str, Callable[[Arguments], Any]] = {
    "dequantize": lambda given: _decoded(given, *given["w"].shape[:-1]),
    "gather_rows": lambda given: _decoded(given, given["ids"].shape[0]),
    "linear": lambda given: _result(
        given,
        "x",
        given["x"].shape[0],
        sum(given[w].shape[0] for w in ("w", "w2", "w3", "w4") if given.get(w) is not None),
    ),
    "route": lambda given: tuple(
        _result(given, "logits", given["logits"].shape[0], given["top_k"], dtype=dtype)
        for dtype in (torch.int32, torch.float32)
    ),
    "expert_matmul": lambda given: _result(given, "x", *given["ids"].shape, given["w"].shape[1]),
    "transposed_matmul": lambda given: _result(
        given,
        "x",
        *(given["x"].shape[:1] if given.get("ids") is None else given["ids"].shape),
        _columns(given, "w"),
    ),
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
    "hadamard": lambda given: _result(given, "x", given["x"].shape[0], math.prod(given["x"].shape[1:])),
    "split_qkv": lambda given: tuple(
        _result(given, "qkv", given["qkv"].shape[0], given[f"{part}_width"]) for part in "qkv"
    ),
    "attention": lambda given: _result(given, "q", *given["q"].shape[:-1], given["v"].shape[-1]),
    "kv_append": lambda given: None,
    "causal_conv": lambda given: _result(given, "x"),
    "gated_delta": lambda given: _result(given, "v"),
    "cached_attention": lambda given: _result(
        given,
        "q" if given.get("gate") is None else "gate",
        *given["q"].shape[:-1],
        _columns(given, "v_cache"),
    ),
    "latent_attention": lambda given: _result(given, "q"),
    "stream_norm": lambda given: _result(given, "x"),
    "select_blocks": lambda given: _result(
        given, "q", given["q"].shape[0], given["top_k"] + 1, dtype=torch.int32
    ),
    "sparse_attention": lambda given: _result(given, "q"),
    "accept_drafts": lambda given: tuple(_result(given, "starts", dtype=torch.int32) for _ in range(2)),
    "sample": lambda given: _result(given, "logits", given["logits"].shape[0], dtype=torch.int32),
}
