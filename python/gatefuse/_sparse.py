"""The two steps of block-sparse attention."""

# mypy: disable-error-code=empty-body

from gatefuse._options import AnyArray, Device, DType, SameArray
from gatefuse._packed import Packed
from gatefuse._run import operator


@operator(first="q")
def select_blocks(
    q: SameArray,
    k_cache: Packed | AnyArray,
    *,
    slots: AnyArray,
    positions: AnyArray,
    block_tokens: int,
    top_k: int,
    page_table: AnyArray | None = None,
    device: Device | None = None,
) -> SameArray:
    """Chooses the blocks of `block_tokens` keys that each token of q [T, heads, size] attends to.

    The cache has one head, of float16 or Q8_0. It, `slots`, `positions` and `page_table` are as in
    `kv_append`, with int32 only. A block's key is the row at its last position, and its score is
    `relu(q @ key).sum()`.

    Gives int32 [T, top_k + 1]: the best `top_k` whole blocks in rising order, then the token's own block if
    that is not whole, and then -1.
    """


@operator(first="q")
def sparse_attention(
    q: SameArray,
    k_cache: Packed | AnyArray,
    v_cache: Packed | AnyArray,
    blocks: AnyArray,
    *,
    slots: AnyArray,
    positions: AnyArray,
    block_tokens: int,
    page_table: AnyArray | None = None,
    gate: AnyArray | None = None,
    scale: float | None = None,
    batch_invariant: bool = False,
    out: SameArray | None = None,
    out_dtype: DType | None = None,
    device: Device | None = None,
) -> SameArray:
    """Attention of q [T, heads, size] to the keys of the listed `blocks`, up to each token's own position.

    The arguments are as in `select_blocks`, which gives such lists. With a `gate`, shaped as q, the result is
    multiplied by `sigmoid(gate)`.
    """
