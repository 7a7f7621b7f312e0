"""The operators that draw tokens from logits, and that compare drafts with the draws."""

# mypy: disable-error-code=empty-body

from gatefuse._options import AnyArray, Device, SameArray
from gatefuse._run import operator


@operator(first="logits")
def sample(
    logits: SameArray,
    *,
    temperatures: AnyArray | None = None,
    top_k: AnyArray | None = None,
    top_p: AnyArray | None = None,
    min_p: AnyArray | None = None,
    seeds: AnyArray | None = None,
    positions: AnyArray | None = None,
    bias: AnyArray | None = None,
    bias_rows: AnyArray | None = None,
    mask: AnyArray | None = None,
    mask_rows: AnyArray | None = None,
    counts: AnyArray | None = None,
    count_rows: AnyArray | None = None,
    penalties: AnyArray | None = None,
    log_probabilities: AnyArray | None = None,
    top_tokens: AnyArray | None = None,
    top_log_probabilities: AnyArray | None = None,
    drafts: AnyArray | None = None,
    depths: AnyArray | None = None,
    device: Device | None = None,
) -> SameArray:
    """Draws a token from each row of float32 logits [R, V], as int32 [R]. By default it takes the likeliest.

    The settings are arrays [R]: float32 `temperatures`, `top_p` and `min_p`, int32 `top_k` and `positions`,
    and int64 `seeds`. A row's random numbers follow from its seed and its position. A row gives -1 if a logit
    is NaN or the largest is not finite, and -2 if no token is allowed.

    Each table comes with int32 [R] that names its row for each row of logits, or -1 for none:

        bias    float32 [any, V], added to the logits
        mask    int32 [any, ceil(V / 32)]; bit v % 32 of word v // 32 allows token v
        counts  int32 [any, V]: twice the times that a token was drawn, plus 1 if the prompt holds it. It is
                updated in place, and needs float32 `penalties` [R, 3]: repetition, presence and frequency

    With int32 `drafts` and `depths` [R], row r takes the last `depths[r]` of `drafts[:r + 1]` as drawn too,
    and `counts` is left as it is.

    These are written if given, from the logits as they came: float32 `log_probabilities` [R] of the drawn
    tokens, and for the N <= 32 likeliest, int32 `top_tokens` with float32 `top_log_probabilities` [R, N].
    """


@operator(first="tokens")
def accept_drafts(
    tokens: SameArray,
    draws: AnyArray,
    *,
    starts: AnyArray,
    table: AnyArray | None = None,
    counts: AnyArray | None = None,
    count_rows: AnyArray | None = None,
    chosen: AnyArray | None = None,
    device: Device | None = None,
) -> tuple[SameArray, SameArray]:
    """Gives the row of each sequence's last token that is kept, and that token's draw. All arrays are int32.

    `tokens` and `draws` [T] hold the sequences end to end, from `starts` [S] on. A sequence's first token is
    kept, and each further one if the token before it is kept and drew it.

    `chosen` [N, S] gets the columns of `table` [N, T] at those rows. `counts` and `count_rows` [S] are as for
    `sample`, and the draws of the tokens that are kept are counted.
    """
