"""The operators of the transformer stack around an MoE layer."""

# mypy: disable-error-code=empty-body

from typing import Any

from gatefuse._options import Activation, ActivationKind, AnyArray, Device, DType, SameArray
from gatefuse._packed import Packed
from gatefuse._run import operator


@operator(first="x")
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
    centered: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray | Any:
    """A residual update of x [T, H] in place, an RMS norm, or both in one pass.

    With `y`: `x += layer_scale * (y + bias)` if either of those is given, and otherwise `x += gate[r] * y`.
    With `norm`, it gives `(rms(x) * weight * (1 + scale[r]) + shift[r]) * out_scale`, and otherwise None.
    `gate`, `scale` and `shift` are tables [R, H], and r is `rows[t]` or 0. A row outside them gives NaN.
    `centered` takes the mean off x before the norm, which makes it a LayerNorm.
    """


@operator(first="x")
def stream_norm(
    x: SameArray,
    weight: AnyArray,
    *,
    y: AnyArray | None = None,
    gate: AnyArray | None = None,
    query: AnyArray | None = None,
    key: AnyArray | None = None,
    y_scale: float = 1.0,
    overwrite: bool = False,
    eps: float = 1e-6,
    out_scale: float = 1.0,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Gives `rms(x) * weight * out_scale` for float32 residual streams x [T, S, H] and `weight` [S, H].

    With y [T, H], each stream first gains `y_scale * share * y` in place, or with `overwrite` becomes that.
    The share is `sigmoid(gate)`, of `gate` [T, S]. With `query` and `key`, shaped as x, it is the sigmoid of
    the signed square root of their dot product over sqrt(H). With neither it is 1.
    """


@operator(first="q")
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
    k_cache: Packed | AnyArray | None = None,
    v_cache: Packed | AnyArray | None = None,
    slots: AnyArray | None = None,
    page_table: AnyArray | None = None,
    v_weight: AnyArray | None = None,
    device: Device | None = None,
) -> None:
    """Prepares q and k, [T, heads, size] or [B, T, heads, size], in place and in one pass.

    Each head gets its bias [heads, size] times `bias_scale`. With `norm`, a head of q or k is then normalized
    and multiplied by its weight [size]. Dimension j is rotated with j + pairs, or with `interleaved` 2j with
    2j + 1, by float32 `cos` and `sin` [T, pairs]. `positions` picks each token's row of longer tables. Last,
    q is multiplied by `q_scale`.

    `v` may have a size of its own. It is never rotated, and is normalized only with `v_weight`.

    With the caches and `slots`, `kv_append` of k and v at `positions` follows. On CUDA, no operator that is
    still queued may then write an argument other than q, k, v and the caches.
    """


@operator(first="gate")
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


@operator(first="x")
def hadamard(
    x: SameArray,
    block_size: int,
    *,
    signs: AnyArray | None = None,
    inverse: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """The orthonormal Walsh-Hadamard transform of each block of `signs * x`, on [T, N].

    With `inverse`, the signs come after the transform. A view [T, A, B, C] is read as [T, A * B * C].
    """


@operator(first="qkv")
def split_qkv(
    qkv: SameArray, q_width: int, k_width: int, v_width: int, *, device: Device | None = None
) -> tuple[SameArray, SameArray, SameArray]:
    """Copies the columns of [T, q_width + k_width + v_width] into three dense arrays, bit for bit."""


@operator(first="q")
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
    """`out_scale * softmax(scale * q @ k.T) @ v`, as [B, Tq, heads, value_size].

    `q` is [B, Tq, heads, size], `k` is [B, Tk, kv_heads, size] and `v` is [B, Tk, kv_heads, value_size].
    `scale` defaults to 1 / sqrt(size). With `causal`, query i sees the keys up to i + Tk - Tq. One that sees
    none gives zeros.
    """


@operator(first="k")
def kv_append(
    k_cache: Packed | AnyArray,
    v_cache: Packed | AnyArray,
    k: AnyArray,
    v: AnyArray,
    slots: AnyArray,
    positions: AnyArray,
    *,
    page_table: AnyArray | None = None,
    device: Device | None = None,
) -> None:
    """Writes `k[t]` to `k_cache[slots[t], positions[t]]`, and the same for `v`.

    A cache is [slots, capacity, kv_heads, size]. A token whose place lies outside it writes nothing.
    It holds floats, or is `packed(data, "Q8_0")`.

    With an int32 `page_table` [slots, width], a cache is a pool [pages, page_tokens, kv_heads, size], and
    position p of a slot lies in page `page_table[slot, p // page_tokens]`.
    """


@operator(first="q")
def cached_attention(
    q: SameArray,
    k_cache: Packed | AnyArray,
    v_cache: Packed | AnyArray,
    *,
    query_starts: AnyArray,
    key_lengths: AnyArray,
    slots: AnyArray,
    scale: float | None = None,
    window: int | None = None,
    sinks: AnyArray | None = None,
    page_table: AnyArray | None = None,
    gate: AnyArray | None = None,
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Causal attention over a cache, for q [T, heads, size] that holds several sequences end to end.

    `query_starts`, `key_lengths` and `slots` are int32, one entry a sequence. A sequence's last query is at
    its last key. `window` counts the query's own position. `sinks` [heads] join the softmax's denominator.

    The caches and `page_table` are as in `kv_append`, and the result has the values' size. With a float32
    `gate` of the result's shape, the result is float32 and is multiplied by `sigmoid(gate)`.
    """


@operator(first="q")
def latent_attention(
    q: SameArray,
    q_rotary: AnyArray,
    cache: Packed | AnyArray,
    *,
    query_starts: AnyArray,
    key_lengths: AnyArray,
    slots: AnyArray,
    scale: float | None = None,
    page_table: AnyArray | None = None,
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Multi-head latent attention (MLA), for q [T, heads, latent] and q_rotary [T, heads, rotary].

    `cache` is [slots, capacity, 1, latent + rotary], or a pool of such pages. Its whole rows are the keys of
    every head, and their first `latent` values are the values. `kv_append` writes it through two views. The
    result is shaped as q, and the other arguments are as in `cached_attention`.
    """
