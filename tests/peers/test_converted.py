"""Each architecture as llama.cpp's own converter writes it, which tests the files' conventions too."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from converted_models import MODELS, join_latent_projections, rewrite, save_model
from model_files import Type
from numpy_moe import row_errors
from test_adapters import adapted
from test_folded_weights import folding
from test_scaled_weights import assert_close, scaling
from test_variants import command
from whole_models import VOCABULARY

from gatefuse import UnsupportedError, _native
from gatefuse.llm import Model
from gatefuse.torch import load_gguf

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
    arguments = [sys.executable, Path(__file__).with_name("convert.py"), converter, *folders.values()]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    if "deepseek2 lite joined" in pairs:
        path = pairs["deepseek2 lite joined"][0]
        rewrite(path, path, join_latent_projections)
    return pairs


def logits_of(path):
    return Model(path, device="cpu", precision="exact").logits(IDS)


def test_no_architecture_is_left_out():
    assert {name.split()[0] for name in MODELS} == set(_native.architectures())


@EACH
def test_logits_match_transformers(name, converted):
    path, dense = converted[name]
    assert_close(logits_of(path), dense(torch.tensor([IDS])).logits[0].numpy())


@EACH
def test_load_gguf_matches_transformers(name, converted):
    path, dense = converted[name]
    model, ids = load_gguf(path, precision="exact", tokenizer=False)[0], torch.tensor([IDS])
    assert_close(model(ids).logits[0].numpy(), dense(ids).logits[0].numpy())
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(
        ids, max_new_tokens=3, eos_token_id=None, attention_mask=torch.ones_like(ids), **options
    )
    assert_close(torch.cat(generated.logits).numpy(), dense(generated.sequences).logits[0, -4:-1].numpy())


@EACH
def test_an_adapter_means_the_same_to_peft_load_gguf_and_the_engine(name, converted, tmp_path):
    path, dense = converted[name]
    left_out = r"lm_head|visual|shared_expert|router"
    # PEFT takes experts for namesakes of a dense layer.
    left_out += "|mlp" * name.startswith(("deepseek2", "glm4moe", "gemma4 with experts"))
    linears = [key for key, module in dense.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = "|".join(re.escape(key) for key in linears if not re.search(left_out, key))
    dense = adapted(copy.deepcopy(dense), targets, lora_alpha=5).requires_grad_(False)
    ids = torch.tensor([IDS])
    dense.save_pretrained(tmp_path)
    expected = dense(ids).logits[0].numpy()
    assert_close(Model(path, device="cpu", precision="exact", lora=tmp_path).logits(IDS), expected)
    if "qwen3vl" not in name:  # whose text model has other names on its own
        packed = peft.PeftModel.from_pretrained(
            load_gguf(path, precision="exact", tokenizer=False)[0], tmp_path
        )
        assert_close(packed(ids).logits[0].numpy(), expected)


@pytest.mark.parametrize("name", ["deepseek2 glm", "gemma4 with experts", "glm4moe", "qwen35moe", "qwen4exp"])
def test_the_engine_applies_all_that_peft_adapts_by_default(name, converted, tmp_path):
    path = converted[name][0]
    packed = adapted(load_gguf(path, precision="exact", tokenizer=False)[0], "all-linear", lora_alpha=5)
    packed.save_pretrained(tmp_path)
    expected = packed.requires_grad_(False)(torch.tensor([IDS])).logits[0].numpy()
    assert_close(Model(path, device="cpu", precision="exact", lora=tmp_path).logits(IDS), expected)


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

    def edit(keys, tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        tensors["blk.0.ssm_in.weight"] = (
            dense.model.layers[0].linear_attn.in_proj_qkvz.weight.numpy(),
            Type.F32,
        )

    assert row_errors(logits_of(rewrite(path, tmp_path / "old.gguf", edit)), logits_of(path)).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3next"])
def test_folding_and_scales_go_with_sorted_rows(name, converted, tmp_path):
    plain = rewrite(converted[name][0], tmp_path / "plain.gguf", scaling(multiplied_in=True))
    folded = rewrite(converted[name][0], tmp_path / "folded.gguf", scaling(then=folding(size=32)))
    assert_close(logits_of(folded), logits_of(plain))


@pytest.mark.parametrize(
    ("name", "added", "value"),
    [
        ("deepseek2 glm", "deepseek2.attention.temperature_scale", 0.1),
        ("deepseek2 glm", "deepseek2.attention.scale", 0.1),
        ("deepseek2 glm", "deepseek2.final_logit_softcapping", 30.0),
        ("deepseek2 glm", "blk.1.attn_k_b.scale", None),
        ("deepseek2 v3", "blk.0.indexer.proj.weight", None),
        ("gemma4", "gemma4.attn_logit_softcapping", 50.0),
        ("gemma4", "per_layer_proj_norm.weight", None),
        ("gemma4", "output.scale", None),
        ("gemma4 with experts", "gemma4.expert_group_count", 2),
        ("gemma4 with experts", "blk.1.exp_probs_b.weight", None),
        ("gemma4 with layer embeddings", "blk.3.laurel_l.weight", None),
        ("gemma4 with layer embeddings", "altup_proj.weight", None),
        ("lfm2", "lfm2.attention.causal", False),
        ("lfm2", "dense_2.weight", None),
        ("lfm2moe", "blk.0.shortconv.conv.bias", None),
        ("qwen3next", "blk.0.ssm_conv1d.bias", None),
        ("qwen3next", "blk.1.ffn_gate_inp.scale", None),
        ("qwen4exp dense", "qwen4exp.hyper_connection.epsilon", 1e-6),
        ("qwen4exp dense", "blk.1.indexer.proj.weight", None),
    ],
)
def test_a_key_or_tensor_that_is_not_applied_is_refused_in_advance(name, added, value, converted, tmp_path):
    def edit(keys, tensors):
        if value is None:
            tensors[added] = np.ones(1, np.float32), Type.F32
        else:
            keys[added] = value

    path = rewrite(converted[name][0], tmp_path / "model.gguf", edit)
    with pytest.raises(UnsupportedError, match=f"'{added}'") as refusal:
        Model(path)
    assert json.loads(command("inspect", path, "--json").stdout)["model_problem"] == str(refusal.value)


@pytest.mark.parametrize("name", ["deepseek2 v3"])
def test_groups_that_were_trained_with_another_ranking_are_refused(name, converted, tmp_path):
    def edit(keys, tensors):
        keys["deepseek2.expert_gating_func"] = 1

    with pytest.raises(UnsupportedError, match="DeepSeek-V2's routing by groups"):
        Model(rewrite(converted[name][0], tmp_path / "model.gguf", edit))


# conda-forge's llama.cpp is too old for qwen35's joined tensors. test_llama_cpp.py has them apart.
# llama.cpp takes queries without a low rank only at the real models' depths, or as in the joined variant.
# It has no qwen4exp either.
@pytest.mark.parametrize(
    "name", [name for name in MODELS if name not in ("qwen35", "deepseek2 lite") and "qwen4exp" not in name]
)
def test_logits_match_llama_cpp(name, converted):
    tests = "--steps 6 --sequences 1,3 --depth 20 --prefill 7,40 --seconds 0"
    options = f"--device cpu --precision exact --tolerance 10 --json {tests}".split()
    output = subprocess.check_output([os.environ["GATEFUSE_VERSUS_LLAMA"], converted[name][0], *options])
    assert np.median([result["difference"] for result in json.loads(output)]) < 1e-2
