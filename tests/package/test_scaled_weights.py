"""A model with scale tensors equals the one that has them multiplied in."""

import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from model_files import Type
from native_models import RECIPES
from numpy_moe import row_errors
from test_folded_weights import folding
from test_variants import IDS, write
from whole_models import with_vocabulary, write_whole_model

from gatefuse.llm import Model
from gatefuse.torch import load_gguf

CASES = {name: RECIPES[name] for name in ("llama", "qwen2moe", "gpt-oss", "qwen35-joined", "qwen35moe")}
CASES["merged"] = replace(RECIPES["qwen3moe"], merged=True)


def scaling(*, multiplied_in=False, then=with_vocabulary):
    def edit(keys, tensors):
        rng = np.random.default_rng(2)
        for name, (data, kind) in list(tensors.items()):
            if data.ndim == 1 or not name.endswith(".weight") or re.search("embd|gate_inp|conv1d", name):
                continue
            scales = rng.uniform(0.5, 1.5, data.shape[:-2] or 1).astype(np.float32)
            if multiplied_in:
                factors = scales.reshape(*data.shape[:-2], 1, 1)
                tensors[name] = gguf.dequantize(data, kind) * factors, Type.F32
            else:
                tensors[name.replace("weight", "scale")] = scales, Type.F32
                tensors[name.replace("weight", "input_scale")] = 7 * scales, Type.F32
        then(keys, tensors)

    return edit


def files(folder, name, then=with_vocabulary):
    """The path of the scaled model, and the logits that it should give."""
    write_whole_model(folder / "plain.gguf", CASES[name], scaling(multiplied_in=True))
    write_whole_model(folder / "scaled.gguf", CASES[name], scaling(then=then))
    return folder / "scaled.gguf", Model(folder / "plain.gguf", device="cpu", precision="exact").logits(IDS)


def assert_close(logits, expected):
    # Rounding may send one token to another expert.
    assert np.sort(row_errors(logits, expected))[-2] < 1e-2


@pytest.mark.parametrize("name", CASES)
def test_the_engine_applies_them(tmp_path, name, device):
    path, expected = files(tmp_path, name)
    model = Model(path, device=device, precision="exact")
    assert_close(model.logits(IDS), expected)
    assert row_errors(model.logits(IDS[:1]), expected[:1]).max() < 1e-2


@pytest.mark.parametrize("name", ["llama", "qwen35moe", "merged"])
def test_they_go_with_folded_weights(tmp_path, name, device):
    path, expected = files(tmp_path, name, folding())
    assert_close(Model(path, device=device, precision="exact").logits(IDS), expected)


@pytest.mark.parametrize("name", ["llama", "qwen2moe", "merged"])
def test_pytorch_applies_them(tmp_path, name):
    path, expected = files(tmp_path, name)
    model = load_gguf(path, precision="exact")[0]
    assert_close(model(torch.tensor([IDS])).logits[0].detach().numpy(), expected)


@pytest.mark.parametrize("name", ["output.scale", "blk.0.attn_q.scale", "blk.1.ffn_up_exps.scale"])
@pytest.mark.parametrize("is_misshapen", [False, True])
def test_a_bad_one_is_refused_by_name(tmp_path, name, is_misshapen):
    values = np.ones(5) if is_misshapen else np.full(6 if "exps" in name else 1, np.nan)
    extra = {name: (values.astype(np.float32), Type.F32)}
    path = write(tmp_path / "model.gguf", "mixtral", edit=lambda tensors: tensors.update(extra))
    for load in Model, load_gguf:
        with pytest.raises(ValueError, match=f"{name}.*{'expected shape' if is_misshapen else 'NaN'}"):
            load(path)
