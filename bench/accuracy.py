"""How far the predictions of `fast`, `exact` and llama.cpp lie apart, on one file and one text.

As for perplexity, the text is cut into windows, and the second half of each is compared.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gatefuse.llm import Model

Rows = NDArray[np.float64]

PAIRS = (("exact", "fast"), ("exact", "llama.cpp"), ("llama.cpp", "fast"))
# llama-perplexity stores no logit further below the largest. All sides get that floor, to be compared fairly.
STORED_RANGE = 16


def log_probabilities(logits: NDArray[np.floating]) -> Rows:
    rows: Rows = np.maximum(logits - logits.max(axis=1, keepdims=True), -STORED_RANGE).astype(np.float64)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return rows


def llama_windows(options: argparse.Namespace, folder: Path) -> Iterator[tuple[list[int], Rows]]:
    """Each window's ids, and llama.cpp's predictions in its second half."""
    stored = folder / "logits"
    sizes = ["--ctx-size", options.window, "--batch-size", options.window, "--chunks", options.windows]
    files = ["--model", options.model, "--file", options.text, "--kl-divergence-base", stored]
    # In longer passes, a build with BLAS would decode the weights, and not run its own kernels.
    sizes += ["--ubatch-size", 16]
    command = [options.llama_perplexity, *files, *map(str, sizes), "--no-escape", "--device", "none"]
    subprocess.run(command, check=True, capture_output=True)
    window, vocabulary, windows = np.fromfile(stored, np.int32, 3, offset=8).tolist()
    ids = np.fromfile(stored, np.int32, windows * window, offset=20).reshape(windows, window)
    row = np.dtype([("scale", "f4"), ("lowest", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows = np.memmap(stored, row, "r", 20 + ids.nbytes, (windows, window - window // 2 - 1))
    for tokens, own in zip(ids.tolist(), rows, strict=True):
        yield tokens, log_probabilities(own["codes"][:, :vocabulary] * own["scale"][:, None])


def compare(options: argparse.Namespace, folder: Path) -> list[dict[str, object]]:
    fast = Model(options.model, device=options.device, context=options.window, precision="fast")
    exact = Model(options.model, device=options.device, context=options.window, precision="exact")
    tokenizer = fast.tokenizer
    own_ids = tokenizer.encode(options.text.read_text(encoding="utf-8"), control=False)
    divergences: dict[tuple[str, str], list[float]] = {pair: [] for pair in PAIRS}
    agreements: dict[tuple[str, str], list[bool]] = {pair: [] for pair in PAIRS}
    for number, (ids, peer) in enumerate(llama_windows(options, folder)):
        if ids != own_ids[number * len(ids) : (number + 1) * len(ids)]:
            raise SystemExit(f"llama.cpp has other token ids in window {number}")
        if tokenizer.adds_bos and tokenizer.bos is not None:
            ids[0] = tokenizer.bos
        sides = {"llama.cpp": peer}
        for name, model in (("fast", fast), ("exact", exact)):
            sides[name] = log_probabilities(model.logits(ids[:-1], len(peer)))
        for pair in PAIRS:
            reference, other = sides[pair[0]], sides[pair[1]]
            divergences[pair] += (np.exp(reference) * (reference - other)).sum(axis=1).tolist()
            agreements[pair] += (reference.argmax(axis=1) == other.argmax(axis=1)).tolist()
    return [
        {
            "reference": pair[0],
            "other": pair[1],
            "tokens": len(values),
            "divergence": float(np.mean(values)),
            "standard_error": float(np.std(values) / len(values) ** 0.5),
            "top_1": float(np.mean(agreements[pair])),
        }
        for pair, values in divergences.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path, help="of at least two windows")
    parser.add_argument("--llama-perplexity", default="llama-perplexity", help="llama.cpp's program")
    parser.add_argument("--device", default="cpu", help="gatefuse's; llama.cpp runs on the CPU")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = compare(options, Path(folder))
    if options.json:
        print(json.dumps(results))
        return
    line = "{other} against {reference}: KL {divergence:.4f} ± {standard_error:.4f}, top-1 {top_1:.1%}"
    print("\n".join(line.format(**result) for result in results))


if __name__ == "__main__":
    main()
