"""The operators of a Gated DeltaNet layer, which carry a state from call to call."""

# mypy: disable-error-code=empty-body

from gatefuse._options import AnyArray, Device, DType, SameArray
from gatefuse._run import operator


@operator(first="x")
def causal_conv(
    x: SameArray,
    weight: AnyArray,
    state: AnyArray,
    *,
    starts: AnyArray,
    slots: AnyArray,
    lengths: AnyArray | None = None,
    silu: bool = False,
    dilation: int = 1,
    token_slots: AnyArray | None = None,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Convolves each channel of x [T, C] with its row of `weight` [C, W], looking only backwards.

    x holds several sequences end to end. `starts`, `slots` and `lengths` are int32, one entry a sequence. Its
    slot of the float32 `state` [slots, W - 1, C] holds its latest inputs, and is updated in place. A length
    counts this call's tokens too, and a sequence that has no others starts from zeros.

    The taps lie `dilation` tokens apart, and the state then has that many times the rows.

    With int32 `token_slots` [T], the state after each token goes to that slot, so that tokens can be taken
    back. -1 stands for the sequence's own slot, which only its last token may name.
    """


@operator(first="q")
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
    convolution: AnyArray | None = None,
    past: AnyArray | None = None,
    norm_weight: AnyArray | None = None,
    gate: AnyArray | None = None,
    counters: AnyArray | None = None,
    batch_invariant: bool = False,
    logistic_gate: bool = False,
    token_slots: AnyArray | None = None,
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

    Four more arguments make it the whole layer, on float32 values. The channels [q | k | v] first go through
    `causal_conv` with `silu`, the weight `convolution` and the state `past`. Each head's result then becomes
    `rms(result) * norm_weight * silu(gate)`, with `gate` shaped as v. `logistic_gate` puts
    `sigmoid(gate)` in place of `silu(gate)`.

    `counters`, int32 zeros [sequences * key_heads], lets CUDA run that layer in fused kernels, unless it must
    be `batch_invariant`. The result is then right only if the starts rise from 0, the slots exist, and no
    operator that is still queued writes an argument other than those with an entry for each token.
    """
