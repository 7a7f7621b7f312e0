#!/usr/bin/env python3
"""What lookup gains where a trained model copies a source file, and costs where it has nothing to copy."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from gatefuse.llm import Model, Reply

SOURCE = '''import csv
from collections import defaultdict


def read_orders(path):
    """Reads the orders of one day from a CSV file."""
    with open(path, newline="") as file:
        return [row for row in csv.DictReader(file) if row["status"] != "cancelled"]


def total_by_customer(orders):
    totals = defaultdict(float)
    for order in orders:
        price = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] += price - float(order.get("discount", 0))
    return dict(totals)


def best_customers(orders, count=10):
    ranked = sorted(total_by_customer(orders).items(), key=lambda item: item[1], reverse=True)
    return [name for name, _ in ranked[:count]]


def report(path):
    orders = read_orders(path)
    for name, total in total_by_customer(orders).items():
        print(f"{name:30} {total:10.2f}")
    print("best:", ", ".join(best_customers(orders)))
'''
RENAME = "Repeat this file exactly, but rename the function `total_by_customer` to `sum_by_customer`."
NOISE = {"temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True}
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "rename": (f"```python\n{SOURCE}```\n\n{RENAME}", {"temperature": 0, "max_tokens": 280}),
    "story": ("Write a story about a lighthouse.", {"seed": 1, "max_tokens": 128}),
    "noise": ("Hello", NOISE | {"seed": 1, "max_tokens": 96}),
}


def speed(replies: list[Reply]) -> float:
    return statistics.median((len(reply.ids) - 1) / reply.decode_seconds for reply in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--draft", default="auto", help="what to compare with none")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print(f"{'model':24} {'task':8} {'tokens':>6} {'none':>8} {'drafts':>8} {'speed-up':>9} {'a round':>8}")
    for file in options.files:
        models = [
            Model(file, device=options.device, context=2048, draft=one) for one in ("none", options.draft)
        ]
        for task, (prompt, settings) in TASKS.items():
            turns = [
                [model.stream(prompt, **settings).wait() for model in models] for _ in range(options.runs)
            ]
            plain, drafted = (speed([turn[side] for turn in turns]) for side in (0, 1))
            last = turns[-1][1]
            print(
                f"{Path(file).stem:24} {task:8} {len(last.ids):6} {plain:8.1f} {drafted:8.1f} "
                f"{drafted / plain:9.2f} {last.drafts.tokens_per_round:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
