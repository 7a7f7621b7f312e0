"""Files that would give wrong results are refused by name, alike by every loader. Harmless keys load."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from model_files import Type
from native_models import RECIPES
from numpy_moe import row_errors
from whole_models import with_vocabulary, write_whole_model

from gatefuse import MoE, UnsupportedError
from gatefuse.llm import Model
from gatefuse.torch import load_gguf

IDS = list(range(3, 43))


def write(path, name, keys=None, edit=None):
    """A key that starts with a dot gets the architecture's name."""
    recipe = RECIPES[name]

    def change(all_keys, tensors):
        with_vocabulary(all_keys, tensors)
        for key, value in (keys or {}).items():
            all_keys[recipe.architecture + key if key.startswith(".") else key] = value
        if edit:
            edit(tensors)

    write_whole_model(path, recipe, change)
    return path


def command(*arguments):
    program = os.environ.get("GATEFUSE_COMMAND", Path(sysconfig.get_path("scripts"), "gatefuse"))
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)


def split_experts(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        bank, kind = tensors.pop(name)
        tensors |= {name.replace("_exps", f".{number}"): (one, kind) for number, one in enumerate(bank)}


def with_value(name, value):
    return lambda tensors: tensors[name][0].put(70, value)


@pytest.mark.parametrize(
    ("keys", "edit", "words"),
    [
        ({"prism.hadamard.weight_names": ["output.weight"]}, None, "'prism.hadamard.weight_names' asks for"),
        ({".expert_group_count": 2, ".expert_group_used_count": 1}, None, "'llama.expert_group_count' asks"),
        ({}, split_experts, "old layout.*convert the model again"),
        ({}, with_value("blk.0.ffn_gate_inp.weight", np.nan), "'blk.0.ffn_gate_inp.weight' holds NaN"),
        ({}, with_value("blk.0.ffn_gate_inp.weight", -np.inf), "gate_inp.weight' holds an infinity"),
        ({}, with_value("blk.0.ffn_norm.weight", np.nan), "'blk.0.ffn_norm.weight' holds NaN"),
    ],
)
def test_all_that_run_a_layer_refuse_it(tmp_path, keys, edit, words):
    path = write(tmp_path / "model.gguf", "mixtral", keys, edit)
    for load in Model, load_gguf, lambda path: MoE.from_gguf(path, 0):
        with pytest.raises(ValueError, match=words) as refusal:
            load(path)
    report = json.loads(command("inspect", path, "--json").stdout)
    assert report["moe_problem"] == report["model_problem"] == str(refusal.value)
    assert command("moe", path, "--device", "cpu").stderr == f"gatefuse: error: {refusal.value}\n"


@pytest.mark.parametrize(
    ("name", "key", "neutral", "other"),
    [
        ("llama", "prism.hadamard.tied_output", False, True),
        ("llama", ".attention.causal", True, False),
        ("llama", ".attention.rope_pattern", [True, True], [True, False]),
        ("granitemoe", ".rope.scaling.finetuned", True, False),
        ("qwen3moe", ".expert_group_count", 1, 3),
        ("qwen35moe", ".rope.dimension_sections", [11, 11, 10, 0], [8, 8, 8, 8]),
        ("gpt-oss", ".attention.sliding_window_pattern", 2, 4),
        ("gpt-oss", ".attention.sliding_window_pattern", [True, False], [False, True]),
        ("gpt-oss", ".rope.freq_base_swa", 500.0, 10000.0),
        ("gpt-oss", ".rope.dimension_count_swa", 64, 32),
        ("gpt-oss", ".attention.key_length_swa", 64, 32),
    ],
)
def test_a_key_that_is_not_applied_must_be_neutral(tmp_path, name, key, neutral, other):
    plain, changed = (
        write(tmp_path / "a.gguf", name, {key: neutral}),
        write(tmp_path / "b.gguf", name, {key: other}),
    )
    for load in (Model,) if name in ("gpt-oss", "qwen35moe") else (Model, load_gguf):
        load(plain)
        with pytest.raises(UnsupportedError, match=f"{key}' asks for"):
            load(changed)


@pytest.mark.parametrize(
    "name",
    ["token_embd.scale", "position_embd.weight", "blk.1.post_ffw_norm.weight", "blk.0.layer_output_scale"],
)
def test_a_tensor_that_is_not_applied_is_refused(tmp_path, name):
    extra = {name: (np.ones(256, np.float32), Type.F32)}
    path = write(tmp_path / "model.gguf", "llama", edit=lambda tensors: tensors.update(extra))
    for load in Model, load_gguf:
        with pytest.raises(UnsupportedError, match=name):
            load(path)


def test_an_image_encoder_in_the_file_is_passed_over(tmp_path):
    extra = {name: (np.ones(256, np.float32), Type.F32) for name in ("v.post_ln.weight", "mm.0.bias")}
    path = write(tmp_path / "a.gguf", "llama", edit=lambda tensors: tensors.update(extra))
    assert np.array_equal(Model(path).logits(IDS), Model(write(tmp_path / "b.gguf", "llama")).logits(IDS))


def test_pytorch_refuses_a_multiplier_that_its_model_lacks(tmp_path):
    with pytest.raises(UnsupportedError, match=r"llama\.embedding_scale"):
        load_gguf(write(tmp_path / "model.gguf", "llama", {".embedding_scale": 12.0}))


@pytest.mark.parametrize(
    ("name", "key", "value", "applied"),
    [
        ("llama", ".rope.scaling.attn_factor", 1.5, True),
        ("llama-3", ".rope.scaling.attn_factor", 1.5, True),
        ("qwen3moe-yarn", ".rope.scaling.attn_factor", 1.5, True),
        ("qwen3moe-yarn", ".rope.scaling.yarn_attn_factor", 1.5, False),
        ("qwen3moe-yarn", ".rope.scaling.yarn_beta_fast", 2.0, True),
        ("qwen3moe-yarn", ".rope.scaling.yarn_truncate", False, True),
    ],
)
def test_both_loaders_rotate_alike(tmp_path, name, key, value, applied):
    plain, path = write(tmp_path / "a.gguf", name), write(tmp_path / "b.gguf", name, {key: value})
    before, after = (Model(file, device="cpu", precision="exact").logits(IDS) for file in (plain, path))
    theirs = load_gguf(path, precision="exact")[0](torch.tensor([IDS])).logits[0].detach().numpy()
    assert np.median(row_errors(after, theirs)) < 3e-3
    assert np.median(row_errors(after, before)) > 1e-2 if applied else np.array_equal(after, before)
