"""The steps of a Mixture-of-Experts layer.

Ids are int32 or int64 [T, k]. An id outside the bank is an empty slot, which gives exact zeros.
"""

# mypy: disable-error-code=empty-body

from gatefuse._options import Activation, ActivationKind, AnyArray, Device, DType, Precision, SameArray, Score
from gatefuse._packed import Packed
from gatefuse._run import operator


@operator(first="logits")
def route(
    logits: SameArray,
    top_k: int,
    *,
    normalize: bool = True,
    score: Score = "softmax",
    bias: AnyArray | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    device: Device | None = None,
) -> tuple[SameArray, SameArray]:
    """Chooses experts from logits [T, E]. Gives int32 ids [T, k], best first, and their float32 weights.

    Experts are ranked by their score plus `bias` [E], and a tie goes to the lower id. With `groups`, only the
    `top_groups` groups whose two best members sum highest take part. The weights are the scores without the
    bias, over their sum if `normalize`, times `scale`.
    """


@operator(first="x")
def expert_matmul(
    x: SameArray,
    w: Packed | AnyArray,
    ids: AnyArray,
    bias: AnyArray | None = None,
    *,
    weight_scale: AnyArray | None = None,
    precision: Precision = "fast",
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """`w[e] @ x + bias[e]` for each e of `ids` [T, k], as [T, k, N].

    `x` is [T, K], shared by a token's slots, or [T, k, K]. `w` is [E, N, K] and `bias` [E, N].
    `weight_scale`, a float32 [E], multiplies each expert's weights, as the scales of the other operators do.
    """


@operator(first="x")
def expert_gate_up(
    x: SameArray,
    gate: Packed | AnyArray,
    up: Packed | AnyArray,
    ids: AnyArray,
    *,
    activation: ActivationKind | Activation = "swiglu",
    gate_bias: AnyArray | None = None,
    up_bias: AnyArray | None = None,
    gate_scale: AnyArray | None = None,
    up_scale: AnyArray | None = None,
    precision: Precision = "fast",
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """`activation(gate[e] @ x + gate_bias[e], up[e] @ x + up_bias[e])` for each e of `ids`, as [T, k, N].

    `gate` and `up` are [E, N, K], and may be the halves of one merged bank.
    """


@operator(first="slots")
def combine(
    slots: SameArray,
    weights: AnyArray,
    *,
    shared: AnyArray | None = None,
    shared_gate: AnyArray | None = None,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Sums slots [T, k, H] by weights [T, k] to [T, H], and adds `sigmoid(shared_gate[t]) * shared[t]`.

    Without `shared_gate` [T], `shared` [T, H] has weight 1.
    """


@operator(first="x")
def moe_experts(
    x: SameArray,
    gate: Packed | AnyArray,
    up: Packed | AnyArray,
    down: Packed | AnyArray,
    ids: AnyArray,
    weights: AnyArray,
    *,
    activation: ActivationKind | Activation = "swiglu",
    first_expert: int = 0,
    gate_bias: AnyArray | None = None,
    up_bias: AnyArray | None = None,
    down_bias: AnyArray | None = None,
    gate_scale: AnyArray | None = None,
    up_scale: AnyArray | None = None,
    down_scale: AnyArray | None = None,
    precision: Precision = "fast",
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Gate/up, down and combine in one call, from x [T, H] to [T, H].

    `gate` and `up` are [E, ffn, H], and `down` is [E, H, ffn]. With `first_expert`, they hold only the
    experts from that id on, so that the results of several ranges add up to the whole. `out` may be `x`.
    """
