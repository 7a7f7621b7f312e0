"""An MoE layer in plain NumPy on PyPI's `gguf`, which shares no code with gatefuse.

As a script it checks `gatefuse moe` on any GGUF file:

    python3 numpy_moe.py build/bin/gatefuse model.gguf --device cpu --layers 0,5
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# On the relative L2 error of each row.
TOLERANCES = {"fast": 4e-2, "exact": 3e-3}
# Closer than this, f32 arithmetic may rank two experts either way.
NEAR_TIE = 1e-5


def logistic(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(x / 2)


def split_parts(path: Path) -> list[Path]:
    match = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)
    if not match:
        return [path]
    return [path.with_name(f"{match[1]}-{n + 1:05}-of-{match[2]}.gguf") for n in range(int(match[2]))]


class Model:
    def __init__(self, path: Path) -> None:
        readers = [gguf.GGUFReader(part) for part in split_parts(path)]
        self.path = path
        self.fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture = self.fields["general.architecture"].contents()

    def key(self, name: str, default: Any = None) -> Any:
        field = self.fields.get(f"{self.architecture}.{name}")
        return field.contents() if field else default

    def moe_layers(self) -> list[int]:
        count = self.key("block_count") - self.key("nextn_predict_layers", 0)
        return [n for n in range(count) if f"blk.{n}.ffn_gate_inp.weight" in self.tensors]


class Layer:
    def __init__(self, model: Model, number: int) -> None:
        self.model = model
        self.prefix = f"blk.{number}."

    def has(self, name: str) -> bool:
        return self.prefix + name in self.model.tensors

    def read(self, name: str, expert: int | None = None) -> Floats:
        tensor = self.model.tensors[self.prefix + name]
        data = tensor.data if expert is None else tensor.data[expert]
        return gguf.dequantize(np.asarray(data), tensor.tensor_type).astype(np.float64)

    def affine(self, name: str, x: Floats, expert: int | None = None) -> Floats:
        product = x @ self.read(f"{name}.weight", expert).T
        return product + self.read(f"{name}.bias", expert) if self.has(f"{name}.bias") else product

    def route(self, x: Floats) -> tuple[NDArray[np.intp], Floats, Floats]:
        """The ids, their weights, and each token's relative margin over its first rejected choice."""
        model = self.model
        sigmoid, normalize, scale, groups = False, model.architecture not in ("qwen2moe", "olmoe"), 1.0, 1
        if model.architecture in ("deepseek2", "glm4moe"):
            sigmoid = (model.key("expert_gating_func") or (2 if model.architecture == "glm4moe" else 1)) == 2
            normalize = model.key("expert_weights_norm", False)
            scale = model.key("expert_weights_scale") or 1.0
            groups = model.key("expert_group_count") or 1

        logits = self.affine("ffn_gate_inp", x)
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = logistic(logits) if sigmoid else powers / powers.sum(axis=1, keepdims=True)
        ranks = scores + self.read("exp_probs_b.bias") if self.has("exp_probs_b.bias") else scores
        margin = np.ones(len(x))
        if groups > 1:
            grouped = ranks.reshape(len(x), groups, -1)
            best, margin = top(np.sort(grouped)[..., -2:].sum(axis=2), model.key("expert_group_used_count"))
            taking_part = (best[:, :, None] == np.arange(groups)).any(axis=1)
            ranks = np.where(taking_part[:, :, None], grouped, -np.inf).reshape(ranks.shape)
        ids, expert_margin = top(ranks, model.key("expert_used_count"))
        weights = np.take_along_axis(scores, ids, axis=1)
        if normalize:
            weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 2.0**-14)
        return ids, weights * scale, np.minimum(margin, expert_margin)

    def activate(self, gate: Floats, up: Floats) -> Floats:
        if self.model.architecture != "gpt-oss":
            return gate * logistic(gate) * up
        gate = np.minimum(gate, 7)
        return gate * logistic(1.702 * gate) * (np.clip(up, -7, 7) + 1)

    def expert(self, x: Floats, expert: int) -> Floats:
        if self.has("ffn_gate_up_exps.weight"):
            gate, up = np.split(self.affine("ffn_gate_up_exps", x, expert), 2, axis=1)
        else:
            gate, up = self.affine("ffn_gate_exps", x, expert), self.affine("ffn_up_exps", x, expert)
        return self.affine("ffn_down_exps", self.activate(gate, up), expert)

    def shared_expert(self, x: Floats) -> Floats:
        gated = self.activate(self.affine("ffn_gate_shexp", x), self.affine("ffn_up_shexp", x))
        out = self.affine("ffn_down_shexp", gated)
        if self.has("ffn_gate_inp_shexp.weight"):
            out *= logistic(x @ self.read("ffn_gate_inp_shexp.weight").reshape(-1, 1))
        return out

    def __call__(self, x: Floats) -> Floats:
        ids, weights, _ = self.route(x)
        out = self.shared_expert(x) if self.has("ffn_up_shexp.weight") else np.zeros_like(x)
        for expert in np.unique(ids):
            tokens, slots = np.nonzero(ids == expert)
            out[tokens] += weights[tokens, slots, None] * self.expert(x[tokens], int(expert))
        return out

    def clear_input(self, tokens: int) -> NDArray[np.float32]:
        """Gaussian rows, none of which is at a near tie."""
        shape = (2 * tokens + 8, self.model.key("embedding_length"))
        rows = np.random.default_rng(tokens).standard_normal(shape, dtype=np.float32)
        return rows[self.route(rows.astype(np.float64))[2] > NEAR_TIE][:tokens]


def top(values: Floats, count: int) -> tuple[NDArray[np.intp], Floats]:
    order = np.argsort(-values, axis=1, kind="stable")
    if count == values.shape[1]:
        return order, np.ones(len(values))
    last, rejected = np.take_along_axis(values, order[:, count - 1 : count + 1], axis=1).T
    return order[:, :count], (last - rejected) / np.abs(last)


def row_errors(actual: NDArray[Any], expected: Floats) -> Floats:
    errors: Floats = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return errors


def command_errors(binary: str, model: Model, layer: int, tokens: int, options: Sequence[str]) -> Floats:
    """The error of each row that `gatefuse moe` gives."""
    oracle = Layer(model, layer)
    x = oracle.clear_input(tokens)
    with tempfile.TemporaryDirectory() as folder:
        source, result = f"{folder}/x.npy", f"{folder}/y.npy"
        np.save(source, x)
        files = [str(model.path), "--layer", str(layer), "--input", source, "--output", result]
        subprocess.run([binary, "moe", *files, *options], check=True, stdout=subprocess.DEVNULL)
        return row_errors(np.load(result), oracle(x.astype(np.float64)))


def numbers(text: str) -> list[int]:
    return [int(item) for item in text.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(description="Check `gatefuse moe` on a GGUF file against NumPy.")
    parser.add_argument("gatefuse", help="the path of the command")
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--layers", type=numbers, help="default: the first and the last MoE layer")
    parser.add_argument("--tokens", type=numbers, default=[1, 64])
    arguments = parser.parse_args()

    model = Model(arguments.file)
    layers = model.moe_layers()
    passed = True
    print("layer  tokens  precision  mean error  worst error")
    for layer in arguments.layers or sorted({layers[0], layers[-1]}):
        for tokens in arguments.tokens:
            for precision, tolerance in TOLERANCES.items():
                options = ["--device", arguments.device, "--precision", precision]
                errors = command_errors(arguments.gatefuse, model, layer, tokens, options)
                within = bool(errors.max() <= tolerance)
                passed = passed and within
                figures = f"{layer:5}  {tokens:6}  {precision:9}  {errors.mean():10.2e}  {errors.max():11.2e}"
                print(figures, " ok" if within else " FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
