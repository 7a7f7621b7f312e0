"""Operators on one matrix of packed weights."""

# mypy: disable-error-code=empty-body

from gatefuse._options import AnyArray, Device, DType, Precision, SameArray
from gatefuse._packed import Packed
from gatefuse._run import operator


@operator(first="w")
def dequantize(
    w: Packed | AnyArray,
    *,
    out: AnyArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> AnyArray:
    """The decoded values of `w`, as float32 [..., N, K]."""


@operator(first="ids")
def gather_rows(
    w: Packed | AnyArray,
    ids: SameArray,
    *,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """The decoded rows `w[ids[t]]` as float32 [T, K], for embeddings. An id outside `w` gives zeros."""


@operator(first="x")
def linear(
    x: SameArray,
    w: Packed | AnyArray,
    bias: AnyArray | None = None,
    *,
    precision: Precision = "fast",
    batch_invariant: bool = False,
    norm_weight: AnyArray | None = None,
    eps: float = 1e-6,
    w2: Packed | AnyArray | None = None,
    bias2: AnyArray | None = None,
    w3: Packed | AnyArray | None = None,
    bias3: AnyArray | None = None,
    w4: Packed | AnyArray | None = None,
    bias4: AnyArray | None = None,
    residual: AnyArray | None = None,
    residual_scale: float = 1.0,
    settled: bool = False,
    weight_scale: AnyArray | None = None,
    weight_scale2: AnyArray | None = None,
    weight_scale3: AnyArray | None = None,
    weight_scale4: AnyArray | None = None,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """`x @ w.T + bias`, from x [T, K] and w [N, K] to [T, N].

    With `norm_weight` [K], x is read as `rms(x) * norm_weight`. The results of `w2` to `w4` follow those of
    `w` in the same rows. In place of both, `residual` [T, N], which may be `out`, makes the result
    `residual + residual_scale * (x @ w.T + bias)`. `settled` promises that no call that is still queued
    writes a weight or a bias, so that a GPU can fetch them early.

    `weight_scale`, a float32 [1], multiplies all of `w`, and the numbered ones do so for `w2` to `w4`.

    These options mean the same in every operator that has them:

        precision        "fast" may round activations to 8 bits; "exact" keeps at least 11
        batch_invariant  a token's bits do not depend on the rest of the batch
        out, out_dtype   the array to write, or the type of a new one; by default, the input's type
        device           where to run, with host arrays copied in and out; by default, where the arrays live
    """


@operator(first="x")
def transposed_matmul(
    x: SameArray,
    w: Packed | AnyArray,
    ids: AnyArray | None = None,
    *,
    weight_scale: AnyArray | None = None,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """`x @ w`, from x [T, N] and w [N, K] to [T, K], which takes a gradient back through `linear`.

    With `ids` [T, k] it does so for `expert_matmul`: w is [E, N, K], x is [T, N] or [T, k, N], and the result
    is [T, k, K].
    """
