"""The operators of the transformer stack around an MoE layer."""

# mypy: no-warn-return-any

from typing import Any

from gatefuse._call import run
from gatefuse._options import Activation, ActivationKind, AnyArray, Device, DType, SameArray


def residual_norm(
    x: SameArray,
    y: AnyArray | None = None,
    *,
    norm: bool = True,
    weight: AnyArray | None = None,
    eps: float = 1e-6,
    rows: AnyArray | None = None,
    gate: AnyArray | None = None,
    scale: AnyArray | None = None,
    shift: AnyArray | None = None,
    bias: AnyArray | None = None,
    layer_scale: AnyArray | None = None,
    out_scale: float = 1.0,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray | Any:
    """A residual update of x [T, H] in place, an RMS norm, or both in one pass.

    With `y`: `x += layer_scale * (y + bias)` if either of those is given, and otherwise `x += gate[r] * y`.
    With `norm`, it gives `(rms(x) * weight * (1 + scale[r]) + shift[r]) * out_scale`, and otherwise None.
    `gate`, `scale` and `shift` are tables [R, H], and r is `rows[t]` or 0. A row outside them gives NaN.
    """
    arguments = {
        "x": x, "y": y, "norm": norm, "weight": weight, "eps": eps, "rows": rows, "gate": gate,
        "scale": scale, "shift": shift, "bias": bias, "layer_scale": layer_scale, "out_scale": out_scale,
        "out": out, "out_dtype": out_dtype, "device": device,
    }  # fmt: skip
    return run("residual_norm", x, arguments)


def qk_norm_rope(
    q: AnyArray,
    k: AnyArray,
    cos: AnyArray | None,
    sin: AnyArray | None,
    *,
    norm: bool = True,
    q_weight: AnyArray | None = None,
    k_weight: AnyArray | None = None,
    eps: float = 1e-6,
    q_scale: float = 1.0,
    v: AnyArray | None = None,
    q_bias: AnyArray | None = None,
    k_bias: AnyArray | None = None,
    v_bias: AnyArray | None = None,
    bias_scale: float = 1.0,
    interleaved: bool = False,
    positions: AnyArray | None = None,
    device: Device | None = None,
) -> None:
    """Prepares q and k, [T, heads, size] or [B, T, heads, size], in place and in one pass.

    Each head gets its bias [heads, size] times `bias_scale`, which is all that happens to `v`. With `norm` it
    is then normalized and multiplied by its weight [size]. Dimension j is rotated with j + pairs, or with
    `interleaved` 2j with 2j + 1, by float32 `cos` and `sin` [T, pairs]. `positions` picks each token's row of
    longer tables. Last, q is multiplied by `q_scale`.
    """
    arguments = {
        "q": q, "k": k, "cos": cos, "sin": sin, "norm": norm, "q_weight": q_weight, "k_weight": k_weight,
        "eps": eps, "q_scale": q_scale, "v": v, "q_bias": q_bias, "k_bias": k_bias, "v_bias": v_bias,
        "bias_scale": bias_scale, "interleaved": interleaved, "positions": positions, "device": device,
    }  # fmt: skip
    run("qk_norm_rope", q, arguments)


def gated_activation(
    gate: SameArray,
    up: AnyArray,
    *,
    kind: ActivationKind | Activation = "swiglu",
    gate_bias: AnyArray | None = None,
    up_bias: AnyArray | None = None,
    out_scale: float = 1.0,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """`kind(gate + gate_bias, up + up_bias) * out_scale`, on [T, N]. `Activation` lists the kinds."""
    arguments = {
        "gate": gate, "up": up, "kind": kind, "gate_bias": gate_bias, "up_bias": up_bias,
        "out_scale": out_scale, "out": out, "out_dtype": out_dtype, "device": device,
    }  # fmt: skip
    return run("gated_activation", gate, arguments)


def split_qkv(
    qkv: SameArray, q_width: int, k_width: int, v_width: int, *, device: Device | None = None
) -> tuple[SameArray, SameArray, SameArray]:
    """Copies the columns of [T, q_width + k_width + v_width] into three dense arrays, bit for bit."""
    arguments = {"qkv": qkv, "q_width": q_width, "k_width": k_width, "v_width": v_width, "device": device}
    return run("split_qkv", qkv, arguments)


def attention(
    q: SameArray,
    k: AnyArray,
    v: AnyArray,
    *,
    causal: bool = False,
    scale: float | None = None,
    out_scale: float = 1.0,
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """`out_scale * softmax(scale * q @ k.T) @ v`, as [B, Tq, heads, size].

    `q` is [B, Tq, heads, size], and `k` and `v` are [B, Tk, kv_heads, size]. `scale` defaults to
    1 / sqrt(size). With `causal`, query i sees the keys up to i + Tk - Tq. One that sees none gives zeros.
    """
    arguments = {
        "q": q, "k": k, "v": v, "causal": causal, "scale": scale, "out_scale": out_scale,
        "batch_invariant": batch_invariant, "out": out, "out_dtype": out_dtype, "device": device,
    }  # fmt: skip
    return run("attention", q, arguments)


def kv_append(
    k_cache: AnyArray,
    v_cache: AnyArray,
    k: AnyArray,
    v: AnyArray,
    slots: AnyArray,
    positions: AnyArray,
    *,
    device: Device | None = None,
) -> None:
    """Writes `k[t]` to `k_cache[slots[t], positions[t]]`, and the same for `v`.

    A cache is [slots, capacity, kv_heads, size]. A token whose place lies outside it writes nothing.
    """
    arguments = {
        "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots, "positions": positions,
        "device": device,
    }  # fmt: skip
    run("kv_append", k, arguments)


def cached_attention(
    q: SameArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    *,
    query_starts: AnyArray,
    key_lengths: AnyArray,
    slots: AnyArray,
    scale: float | None = None,
    window: int | None = None,
    sinks: AnyArray | None = None,
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Causal attention over a cache, for q [T, heads, size] that holds several sequences end to end.

    `query_starts`, `key_lengths` and `slots` are int32, one entry a sequence. A sequence's last query is at
    its last key. `window` counts the query's own position. `sinks` [heads] join the softmax's denominator.
    """
    arguments = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "query_starts": query_starts,
        "key_lengths": key_lengths, "slots": slots, "scale": scale, "window": window, "sinks": sinks,
        "batch_invariant": batch_invariant, "out": out, "out_dtype": out_dtype, "device": device,
    }  # fmt: skip
    return run("cached_attention", q, arguments)
