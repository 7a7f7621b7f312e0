#!/usr/bin/env python3
"""What a JSON schema costs a stream, and a stream without one beside it. Prints medians of tokens/s."""

import argparse
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gatefuse.llm import Model, Reply, Tokenizer

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "team": {"enum": ["red", "green", "blue"]},
    },
    "required": ["name", "age", "team"],
    "additionalProperties": False,
}
FREE: dict[str, Any] = {"ignore_eos": True}
# Neither can end early, whatever the model's weights are.
BOUND: dict[str, dict[str, Any]] = {
    "records": {"json_schema": {"type": "array", "items": RECORD, "minItems": 500}},
    "strings": {"json_schema": {"type": "array", "items": {"type": "string"}, "minItems": 5000}},
}


def speeds(model: Model, streams: Sequence[dict[str, Any]], options: argparse.Namespace) -> list[float]:
    rounds = []
    with ThreadPoolExecutor(len(streams)) as readers:
        for seed in range(options.rounds + 1):
            replies = [
                model.stream("A list:", raw=True, max_tokens=options.tokens, seed=seed, **one)
                for one in streams
            ]
            rounds.append(
                [(len(one.ids) - 1) / one.decode_seconds for one in readers.map(Reply.wait, replies)]
            )
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--vocabulary", metavar="FILE", help="a real one, for a model with random weights")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_gguf(options.vocabulary or options.file)
    model = Model(options.file, tokenizer=tokenizer, device=options.device, context=2048, sequences=2)
    print(f"{model.placement}\n{'schema':8} {'alone':>8} {'in a pair':>10} {'the other':>10}")
    for name, settings in {"none": FREE, **BOUND}.items():
        (alone,), (paired, other) = (
            speeds(model, [settings], options),
            speeds(model, [settings, FREE], options),
        )
        print(f"{name:8} {alone:8.1f} {paired:10.1f} {other:10.1f}", flush=True)


if __name__ == "__main__":
    main()
