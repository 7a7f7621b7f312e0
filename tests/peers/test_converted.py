"""Each architecture as llama.cpp's own converter writes it, which tests the files' conventions too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from converted_models import MODELS, join_latent_projections, save_model
from numpy_moe import row_errors
from whole_models import VOCABULARY

from gatefuse import _native
from gatefuse.llm import Model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
EACH = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def converted(request, tmp_path_factory):
    """The models of the selected tests, in one run of the converter, which is slow to start."""
    tests = [test for test in request.session.items if "converted" in test.fixturenames]
    names = dict.fromkeys(test.callspec.params["name"] for test in tests)
    folders = {name: tmp_path_factory.mktemp("model") for name in names}
    pairs = {name: (folder / "model.gguf", save_model(name, folder)) for name, folder in folders.items()}
    (converter,) = Path(os.environ["GATEFUSE_MODELS"]).glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
    command = [sys.executable, Path(__file__).with_name("convert.py"), converter, *folders.values()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    if "deepseek2 lite joined" in pairs:
        join_latent_projections(pairs["deepseek2 lite joined"][0])
    return pairs


def test_no_architecture_is_left_out():
    assert {name.split()[0] for name in MODELS} == set(_native.architectures())


@EACH
def test_logits_match_transformers(name, converted):
    path, dense = converted[name]
    logits = Model(path, device="cpu", precision="exact").logits(IDS)
    # Rounding may send one token to another expert.
    assert np.sort(row_errors(logits, dense(torch.tensor([IDS])).logits[0].numpy()))[-2] < 1e-2


@EACH
def test_steps_after_a_cached_prefix_follow_transformers(name, converted):
    path, dense = converted[name]
    model = Model(path, device="cpu", precision="exact")
    first = model.stream(IDS, temperature=0, max_tokens=2, allowed_tokens=range(256)).wait()
    prompt = IDS + first.ids + IDS[:5]
    reply = model.stream(prompt, temperature=0, max_tokens=8, allowed_tokens=range(256)).wait()
    assert reply.cached_tokens >= len(IDS)
    logits = dense(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1, :256]
    assert (logits.max(dim=1).values - logits[range(8), reply.ids]).max() < 1e-2 * logits.std()


@pytest.mark.parametrize("name", ["qwen3next"])
def test_an_old_file_has_the_delta_rule_s_inputs_as_transformers_does(name, converted, tmp_path):
    path, dense = converted[name]
    source = gguf.GGUFReader(path)
    old = gguf.GGUFWriter(tmp_path / "old.gguf", name)
    for key, field in source.fields.items():
        if key.startswith((name, "tokenizer")):
            old.add_key_value(key, field.contents(), *field.types)
    for tensor in source.tensors:
        if tensor.name not in ("blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"):
            old.add_tensor(tensor.name, tensor.data)
    old.add_tensor("blk.0.ssm_in.weight", dense.model.layers[0].linear_attn.in_proj_qkvz.weight.numpy())
    old.write_header_to_file()
    old.write_kv_data_to_file()
    old.write_tensors_to_file()
    old.close()
    got, expected = (
        Model(one, device="cpu", precision="exact").logits(IDS) for one in (tmp_path / "old.gguf", path)
    )
    assert row_errors(got, expected).max() < 1e-3


# conda-forge's llama.cpp is too old for qwen35's joined tensors. test_llama_cpp.py has them apart.
# llama.cpp takes queries without a low rank only at the real models' depths, or as in the joined variant.
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("qwen35", "deepseek2 lite")])
def test_logits_match_llama_cpp(name, converted):
    tests = "--steps 6 --sequences 1,3 --depth 20 --prefill 7,40 --seconds 0"
    options = f"--device cpu --precision exact --tolerance 10 --json {tests}".split()
    output = subprocess.check_output([os.environ["GATEFUSE_VERSUS_LLAMA"], converted[name][0], *options])
    assert np.median([result["difference"] for result in json.loads(output)]) < 1e-2
