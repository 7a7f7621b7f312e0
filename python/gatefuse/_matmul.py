"""Operators on one matrix of packed weights."""

# mypy: no-warn-return-any

from gatefuse._call import run
from gatefuse._options import AnyArray, Device, DType, Precision, SameArray
from gatefuse._packed import Packed


def dequantize(
    w: Packed | AnyArray,
    *,
    out: AnyArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> AnyArray:
    """The decoded values of `w`, as float32 [..., N, K]."""
    arguments = {"w": w, "out": out, "out_dtype": out_dtype, "device": device}
    return run("dequantize", w.data if isinstance(w, Packed) else w, arguments)


def gather_rows(
    w: Packed | AnyArray,
    ids: SameArray,
    *,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """The decoded rows `w[ids[t]]` as float32 [T, K], for embeddings. An id outside `w` gives zeros."""
    arguments = {"w": w, "ids": ids, "out": out, "out_dtype": out_dtype, "device": device}
    return run("gather_rows", ids, arguments)


def linear(
    x: SameArray,
    w: Packed | AnyArray,
    bias: AnyArray | None = None,
    *,
    precision: Precision = "fast",
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """`x @ w.T + bias`, from x [T, K] and w [N, K] to [T, N].

    These options mean the same in every operator that has them:

        precision        "fast" may round activations to 8 bits; "exact" keeps at least 11
        batch_invariant  a token's bits do not depend on the rest of the batch
        out, out_dtype   the array to write, or the type of a new one; by default, the input's type
        device           where to run, with host arrays copied in and out; by default, where the arrays live
    """
    arguments = {
        "x": x, "w": w, "bias": bias, "precision": precision, "batch_invariant": batch_invariant, "out": out,
        "out_dtype": out_dtype, "device": device,
    }  # fmt: skip
    return run("linear", x, arguments)
