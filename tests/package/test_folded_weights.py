"""A model with a Hadamard transform folded into its weights is the same model."""

import json
import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
from model_files import Type
from native_models import RECIPES, grouped
from numpy_moe import row_errors
from test_variants import IDS, command
from whole_models import with_vocabulary, write_whole_model

from gatefuse import MoE, UnsupportedError
from gatefuse.llm import Model
from gatefuse.torch import load_gguf

EMBEDDING = "token_embd.weight"
ALL = r"^output\.|attn_(q|k|v|qkv|gate|output)\.|ffn_(gate|up|down|gate_up)(_exps|_shexp)?\.|ssm_out"


def folding(names=ALL, *, size=128, signs=True, embedding=True, in_groups=False, keys=None):
    """An edit that folds the weights whose names match, and then sets or removes `keys`."""
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / size**0.5

    def edit(all_keys, tensors):
        with_vocabulary(all_keys, tensors)
        chosen = [name for name in tensors if re.search(names, name) and name.endswith(".weight")]
        by_width, rng = {}, np.random.default_rng(1)
        for name in chosen + [EMBEDDING] * embedding:
            values = gguf.dequantize(*tensors[name])
            if in_groups and "ssm_out" in name:
                values = grouped(values, 1)
            if signs:
                values = values * by_width.setdefault(values.shape[-1], rng.choice([-1, 1], values.shape[-1]))
            folded = (values.reshape(-1, size) @ matrix).reshape(values.shape)
            tensors[name] = folded.astype(np.float32), Type.F32
        is_tied = embedding and "output.weight" not in tensors
        own = {
            "version": 2 if is_tied else 1,
            "tied_output": is_tied,
            "block_size": size,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit" if signs else "identity",
            "sign_widths": list(by_width),
            "sign_values": [int(sign) for vector in by_width.values() for sign in vector],
            "weight_names": chosen,
            "inverse_weight_names": [EMBEDDING] * embedding,
            "gdn_v_grouped": in_groups,
        } | (keys or {})
        all_keys |= {f"prism.hadamard.{key}": value for key, value in own.items() if value not in (None, [])}

    return edit


CASES = {
    "llama": (RECIPES["llama"], folding(signs=False, size=256)),
    "llama-in-part": (RECIPES["llama"], folding("attn_[qv]|0.ffn_down|1.ffn_(gate|up)", embedding=False)),
    "tied": (RECIPES["qwen3"], folding(size=16)),
    "tied-and-plain": (RECIPES["qwen3"], folding(embedding=False)),
    "merged-experts": (replace(RECIPES["qwen3moe"], merged=True), folding(size=32)),
    "tiled-heads": (RECIPES["qwen35"], folding()),
    "grouped-heads": (RECIPES["qwen35moe"], folding(in_groups=True)),
    "shared-expert": (RECIPES["qwen35moe"], folding("(gate|up)_shexp|0.ffn_down_exps")),
}


@pytest.fixture(scope="module", params=CASES)
def paths(request, tmp_path_factory):
    recipe, edit = CASES[request.param]
    folder = tmp_path_factory.mktemp("models")
    write_whole_model(folder / "plain.gguf", recipe, with_vocabulary)
    write_whole_model(folder / "folded.gguf", recipe, edit)
    return folder / "plain.gguf", folder / "folded.gguf"


def test_logits_are_those_of_the_plain_model(paths, device):
    expected = Model(paths[0], device="cpu", precision="exact").logits(IDS)
    for options in [{}] if device == "cpu" else [{}, {"cpu_experts": 1}]:
        model = Model(paths[1], device=device, precision="exact", **options)
        # Rounding may send one token to another expert.
        assert np.sort(row_errors(model.logits(IDS), expected))[-2] < 1e-2
        assert row_errors(model.logits(IDS[:1]), expected[:1]).max() < 1e-2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"version": 3}, "version': expected 1 or 2, got 3"),
        ({"version": 2}, "tied_output': expected it to be true in version 2"),
        ({"version": 2, "tied_output": True}, "tied_output': .*there is no 'output.weight'"),
        ({"permutation": 1}, "permutation' asks for"),
        ({"transform": "paley"}, "transform': expected .*got 'paley'"),
        ({"axis": None}, "axis' is missing"),
        ({"block_size": 96}, "block_size': expected a power of two"),
        ({"block_size": 512, "sign_mode": "identity"}, "block_size': expected a divisor of the 256 columns"),
        ({"sign_mode": "seeded"}, "sign_mode': expected 'identity' or 'explicit'"),
        ({"sign_values": [2] * 256}, "sign_values': expected only 1 and -1"),
        ({"sign_widths": [4096]}, "sign_widths': expected distinct multiples"),
        ({"sign_widths": [128], "sign_values": [1] * 256}, "sign_widths': .*a sum of 256"),
        ({"sign_widths": [128], "sign_values": [1] * 128}, "sign_widths': expected the 256 columns"),
        ({"weight_names": [1]}, "weight_names': expected a list of names"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, "can be folded, got 'blk.0.attn_norm.weight'"),
        ({"weight_names": ["blk.9.attn_q.weight"]}, "no tensor 'blk.9.attn_q.weight'"),
        ({"weight_names": ["output.weight"] * 2}, "'output.weight' again"),
        ({"weight_names": ["blk.0.ffn_up.weight"]}, "together, got only 'blk.0.ffn_up.weight'"),
        ({"inverse_weight_names": ["output.weight"]}, "inverse_weight_names': expected only"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, keys, words):
    write_whole_model(tmp_path / "model.gguf", RECIPES["llama"], folding("attn_q", keys=keys))
    with pytest.raises(ValueError, match=words):
        Model(tmp_path / "model.gguf")


def test_another_architecture_is_refused_in_advance(tmp_path):
    write_whole_model(path := tmp_path / "model.gguf", RECIPES["granitemoe"], folding("attn_q"))
    with pytest.raises(UnsupportedError, match=r"prism\.hadamard\.version.*this architecture") as refusal:
        Model(path)
    assert json.loads(command("inspect", path, "--json").stdout)["model_problem"] == str(refusal.value)


def test_only_the_engine_takes_the_file(tmp_path):
    write_whole_model(path := tmp_path / "model.gguf", RECIPES["mixtral"], folding())
    for load in load_gguf, lambda path: MoE.from_gguf(path, 0):
        with pytest.raises(UnsupportedError, match=r"prism\.hadamard\.version.*only the engine") as refusal:
            load(path)
    report = json.loads(command("inspect", path, "--json").stdout)
    assert (report["moe_problem"], report["model_problem"]) == (str(refusal.value), None)
    assert command("moe", path, "--device", "cpu").stderr == f"gatefuse: error: {refusal.value}\n"
