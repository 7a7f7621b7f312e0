"""How far the predictions of `fast`, `exact` and llama.cpp lie apart, on one file and one text.

As for perplexity, the text is cut into windows, and the second half of each is compared. With --kv-type,
it compares a cache of that type with an F16 one instead, in both precisions, and needs no llama.cpp.
With --original, all three are held against the file that the model was quantized from.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatefuse.llm import Model

Rows = NDArray[np.float64]
Sides = Iterator[dict[str, Rows]]  # of each window, the predictions by who made them

PRECISIONS = ("exact", "fast")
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


def load(options: argparse.Namespace, path: Path | None = None, **more: Any) -> Model:
    return Model(path or options.model, device=options.device, context=options.window, sequences=1, **more)


def text_ids(options: argparse.Namespace, model: Model) -> list[int]:
    return model.tokenizer.encode(options.text.read_text(encoding="utf-8"), control=False)


def predictions(model: Model, ids: list[int]) -> Rows:
    tokenizer = model.tokenizer
    first = tokenizer.bos if tokenizer.adds_bos and tokenizer.bos is not None else ids[0]
    return log_probabilities(model.logits([first, *ids[1:-1]], len(ids) - len(ids) // 2 - 1))


def beside_llama(options: argparse.Namespace) -> Sides:
    models = {precision: load(options, precision=precision) for precision in PRECISIONS}
    if options.original is not None:
        models["original"] = load(options, options.original, precision="exact")
    own_ids = text_ids(options, models["fast"])
    with tempfile.TemporaryDirectory() as folder:
        for number, (ids, peer) in enumerate(llama_windows(options, Path(folder))):
            if ids != own_ids[number * len(ids) : (number + 1) * len(ids)]:
                raise SystemExit(f"llama.cpp has other token ids in window {number}")
            yield {name: predictions(model, ids) for name, model in models.items()} | {"llama.cpp": peer}


def of_both_caches(options: argparse.Namespace) -> Sides:
    models = {
        f"{precision} with {kv_type}": load(options, precision=precision, kv_type=kv_type)
        for precision in PRECISIONS
        for kv_type in ("f16", options.kv_type)
    }
    ids = text_ids(options, models["fast with f16"])
    if len(ids) < options.window:
        raise SystemExit(f"the text has {len(ids)} tokens, which is less than a window")
    for start in range(0, len(ids) - options.window + 1, options.window)[: options.windows]:
        yield {
            name: predictions(model, ids[start : start + options.window]) for name, model in models.items()
        }


def compare(windows: Sides, pairs: list[tuple[str, str]]) -> list[dict[str, object]]:
    divergences: dict[tuple[str, str], list[float]] = {pair: [] for pair in pairs}
    agreements: dict[tuple[str, str], list[bool]] = {pair: [] for pair in pairs}
    for sides in windows:
        for pair in pairs:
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
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--kv-type", choices=["q8_0"], help="the cache to compare with an F16 one")
    other.add_argument("--original", type=Path, help="the model before it was quantized")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.original is not None:
        results = compare(beside_llama(options), [("original", side) for side in (*PRECISIONS, "llama.cpp")])
    elif options.kv_type is None:
        pairs = [("exact", "fast"), ("exact", "llama.cpp"), ("llama.cpp", "fast")]
        results = compare(beside_llama(options), pairs)
    else:
        pairs = [
            ("exact with f16", f"exact with {options.kv_type}"),
            ("exact with f16", "fast with f16"),
            ("exact with f16", f"fast with {options.kv_type}"),
        ]
        results = compare(of_both_caches(options), pairs)
    if options.json:
        print(json.dumps(results))
        return
    line = "{other} against {reference}: KL {divergence:.5f} ± {standard_error:.5f}, top-1 {top_1:.1%}"
    print("\n".join(line.format(**result) for result in results))


if __name__ == "__main__":
    main()
