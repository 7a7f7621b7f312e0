"""How well a model predicts a text."""

import math

import numpy as np
from tqdm import tqdm

from gatefuse._advice import warn
from gatefuse.llm._model import Model
from gatefuse.llm._settings import as_count

_FEWEST_TOKENS = 4


def as_window(tokens: object) -> int:
    return as_count("window", tokens, _FEWEST_TOKENS)


def perplexity(model: Model, text: str, *, window: int = 512, progress: bool = False) -> float:
    """By llama.cpp's method, so that the figures compare.

    The text is cut into whole windows of tokens, and the second half of each is scored. A shorter text is one
    window.
    """
    window = as_window(window)
    tokenizer = model.tokenizer
    ids = tokenizer.encode(text, control=False)
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(f"text: expected at least {_FEWEST_TOKENS} tokens, got {len(ids)}")
    window, most = min(window, len(ids)), max(model.context, _FEWEST_TOKENS)
    if window > most:
        warn(
            f"the window is cut from {window} to the context's {most} tokens", "a larger $context avoids that"
        )
        window = most
    starts = range(0, len(ids) - window + 1, window)
    surprise, scored = 0.0, window - window // 2 - 1
    for start in tqdm(starts, unit="window", leave=False, disable=None if progress else True):
        tokens = ids[start : start + window]
        if tokenizer.adds_bos and tokenizer.bos is not None:
            tokens[0] = tokenizer.bos
        for row, token in zip(model.logits(tokens[:-1], scored), tokens[-scored:], strict=True):
            peak = float(row.max())
            surprise += peak + math.log(np.exp(row - peak).sum(dtype=np.float64)) - float(row[token])
    if not math.isfinite(surprise):
        raise ValueError("the logits are not finite, so the weights are damaged")
    return float(np.exp(surprise / (len(starts) * scored)))
