"""The operators of a Gated DeltaNet layer, which carry a state from call to call."""

# mypy: no-warn-return-any

from gatefuse._call import run
from gatefuse._options import AnyArray, Device, DType, SameArray


def causal_conv(
    x: SameArray,
    weight: AnyArray,
    state: AnyArray,
    *,
    starts: AnyArray,
    slots: AnyArray,
    lengths: AnyArray | None = None,
    silu: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Convolves each channel of x [T, C] with its row of `weight` [C, W], looking only backwards.

    x holds several sequences end to end. `starts`, `slots` and `lengths` are int32, one entry a sequence. Its
    slot of the float32 `state` [slots, W - 1, C] holds its latest inputs, and is updated in place. A length
    counts this call's tokens too, and a sequence that has no others starts from zeros.
    """
    arguments = {
        "x": x, "weight": weight, "state": state, "starts": starts, "slots": slots, "lengths": lengths,
        "silu": silu, "out": out, "out_dtype": out_dtype, "device": device,
    }  # fmt: skip
    return run("causal_conv", x, arguments)


def gated_delta(
    q: SameArray,
    k: AnyArray,
    v: AnyArray,
    state: AnyArray,
    *,
    decay: AnyArray,
    decay_bias: AnyArray,
    decay_scale: AnyArray,
    strength: AnyArray,
    starts: AnyArray,
    slots: AnyArray,
    lengths: AnyArray | None = None,
    tiled_heads: bool = False,
    eps: float = 1e-6,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """The gated delta rule on q and k [T, key_heads, key size] and v [T, heads, value size].

    q and k are scaled to length 1, and q is divided by sqrt(key size). Each head's S in the float32 `state`
    [slots, heads, key size, value size] is then updated token by token, and gives `S.T @ q`:

        S *= exp(decay_scale * softplus(decay + decay_bias))
        S += outer(k, logistic(strength) * (v - S.T @ k))

    `decay` and `strength` are [T, heads]. With `tiled_heads`, head h uses key head h % key_heads, as GGUF
    stores them. The sequences are given as for `causal_conv`.
    """
    arguments = {
        "q": q, "k": k, "v": v, "state": state, "decay": decay, "decay_bias": decay_bias,
        "decay_scale": decay_scale, "strength": strength, "starts": starts, "slots": slots,
        "lengths": lengths, "tiled_heads": tiled_heads, "eps": eps, "out": out, "out_dtype": out_dtype,
        "device": device,
    }  # fmt: skip
    return run("gated_delta", q, arguments)
