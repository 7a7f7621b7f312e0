"""PEFT on what load_gguf gives, and adapters in the engine, against PEFT on the decoded weights."""

import json
import runpy
import sys
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
from calls import assert_close
from model_files import Type
from safetensors.numpy import load_file, save_file
from whole_models import (
    NAMES,
    RECIPES,
    VOCABULARY,
    file_tensors,
    with_vocabulary,
    write_file,
    write_whole_model,
)

from gatefuse import UnsupportedError
from gatefuse._llm_command import main
from gatefuse.llm import Model
from gatefuse.torch import load_gguf

IDS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERY = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
ROOT = Path(__file__).parents[2]
fine_tune = runpy.run_path(str(ROOT / "examples/fine_tune.py"))["fine_tune"]


def adapted(model, targets, **settings):
    """With an adapter that changes the logits by far more than any tolerance."""
    settings = {"r": 5, "lora_alpha": 7, "target_modules": targets} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for _, tensor in sorted((name, one) for name, one in model.named_parameters() if "lora_" in name):
            values = torch.randn(tensor.shape, generator=generator) * 0.4 * tensor.shape[1] ** -0.5
            tensor.copy_(values.half())
    return model


@pytest.mark.parametrize("name", ["qwen2moe", "granitemoe", "llama"])
def test_the_gradients_of_a_lora_match(tmp_path, name, torch_device):
    dense = write_whole_model(tmp_path / "model.gguf", RECIPES[name])
    packed = load_gguf(tmp_path / "model.gguf", torch_device, dtype=torch.float32, precision="exact")[0]
    packed.gradient_checkpointing_enable()
    found = []
    for model in (packed, dense):
        model, ids = adapted(model, EVERY if name == "llama" else ATTENTION).train(), IDS.to(model.device)
        model(ids, labels=ids, output_router_logits=name == "qwen2moe").loss.backward()
        gradients = {key: one.grad for key, one in model.named_parameters() if one.requires_grad}
        found.append(torch.cat([gradients[key].flatten() for key in sorted(gradients)])[None].cpu().numpy())
    assert_close(*found, 1e-2)


def test_the_example_trains_as_on_decoded_weights_and_the_engine_takes_its_adapter(tmp_path):
    path, ids = tmp_path / "model.gguf", IDS[0].tolist()
    dense = write_whole_model(path, RECIPES["qwen3moe"])
    packed = load_gguf(path, precision="exact")[0]
    ours, theirs = (
        fine_tune(model, ids, tmp_path / name, 4, 12, 1e-3) for model, name in ((packed, "a"), (dense, "b"))
    )
    assert ours[-1] < 0.9 * ours[0]
    np.testing.assert_allclose(ours, theirs, rtol=2e-2)
    logits = Model(path, lora=tmp_path / "a", precision="exact").logits(ids)
    assert_close(logits, packed.eval()(IDS[:1]).logits[0].detach().numpy(), 1e-2)


def as_llama_cpp_converts(folder, recipe, **more):
    tensors = {}
    for name, data in load_file(folder / "adapter_model.safetensors").items():
        name, side = name.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        for own, stored in NAMES.items():
            name = name.replace(own, stored)
        data = file_tensors(recipe, f"{name}.weight", data)[f"{name}.weight"] if side == "B" else data
        kind = Type.Q8_0 if name.endswith("attn_v") and side == "A" else Type.F16
        tensors[f"{name}.weight.lora_{side.lower()}"] = gguf.quantize(np.ascontiguousarray(data), kind), kind
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 7.0} | more
    write_file(folder / "adapter.gguf", keys.pop("architecture", recipe.architecture), keys, tensors)
    return folder / "adapter.gguf"


@pytest.mark.parametrize(
    ("name", "targets", "settings"),
    [
        ("llama", EVERY, {}),
        ("granitemoe", ["k_proj", "o_proj"], {}),
        ("llama-3", ["v_proj", "up_proj"], {"use_rslora": True}),
        (
            "qwen3moe",
            ATTENTION,
            {"rank_pattern": {"k_proj": 12}, "alpha_pattern": {"1.self_attn.q_proj": 20}},
        ),
    ],
)
def test_the_engine_matches_peft(tmp_path, device, name, targets, settings):
    path, ids = tmp_path / "model.gguf", IDS[0].tolist()
    dense = write_whole_model(path, RECIPES[name], with_vocabulary)
    before = dense(IDS[:1]).logits[0]
    dense = adapted(dense, targets, **settings)
    dense.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = dense(IDS[:1]).logits[0]
    assert (expected - before).norm() > 0.05 * before.norm()
    for lora in [tmp_path] if settings else [tmp_path, as_llama_cpp_converts(tmp_path, RECIPES[name])]:
        model = Model(path, device=device, lora=lora, precision="exact")
        assert_close(model.logits(ids), expected.numpy(), 1e-2)
        reply = model.stream(ids, temperature=0, max_tokens=4).wait()  # on the kernels for decoding
        logits = dense(torch.tensor([ids + reply.ids])).logits[0, len(ids) - 1 : -1].detach()
        assert (logits.max(dim=1).values - logits[range(4), reply.ids]).max() < 1e-2 * logits.std()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    write_whole_model(folder / "model.gguf", RECIPES["qwen2moe"], with_vocabulary)
    adapted(load_gguf(folder / "model.gguf")[0], "all-linear").save_pretrained(folder)
    return folder


def test_the_command_and_the_server_apply_it(saved, capsys):
    from servers import command  # which needs the clients' packages

    path, greedy = saved / "model.gguf", {"temperature": 0, "max_tokens": 12}
    plain, expected = (
        Model(path, device="cpu", lora=lora).generate("hello", raw=True, **greedy) for lora in (None, saved)
    )
    assert plain != expected
    flags = ["--raw", "--temperature", "0", "--max-tokens", "12", "--device", "cpu", "--lora", str(saved)]
    assert main(["run", str(path), "--prompt", "hello", *flags]) == 0
    assert capsys.readouterr().out == expected + "\n"
    with command(path, "--lora", saved) as server:
        assert (
            server.openai().completions.create(model="any", prompt="hello", **greedy).choices[0].text
            == expected
        )


def test_the_benchmark_runs(saved, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(saved / "model.gguf"), "--tokens", "3", "--rounds", "1"])
    runpy.run_path(str(ROOT / "bench/python_adapter.py"), run_name="__main__")
    assert "with 8 matrices adapted" in capsys.readouterr().out


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


def changed(change):
    return lambda tensors: {
        name: change(value) if "0.self_attn.k_proj.lora_A" in name else value
        for name, value in tensors.items()
    }


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"use_dora": True}, UnsupportedError, "does not apply use_dora=True"),
        ({"modules_to_save": ["lm_head"]}, UnsupportedError, r"modules_to_save=\['lm_head'\]"),
        ({"init_lora_weights": "pissa"}, UnsupportedError, "'pissa' needs other weights"),
        ({"peft_type": "IA3"}, UnsupportedError, "expected 'LORA', got 'IA3'"),
        ({"lora_alpha": "7"}, ValueError, "lora_alpha: expected a number"),
        ({"alpha_pattern": {"(": 1}}, ValueError, "alpha_pattern"),
        (renamed("layers.1", "layers.2"), ValueError, r"no matrix for 'model\.layers\.2\..*another model's"),
        (
            changed(lambda one: one[:, :128].copy()),
            ValueError,
            r"k_proj': expected shape \[128, 256\], got \[128, 128",
        ),
        (changed(lambda one: one[:4].copy()), ValueError, "k_proj': expected two matrices of one rank"),
        (changed(lambda one: one * np.nan), ValueError, "k_proj' holds NaN"),
        (
            renamed("self_attn.o_proj", "mlp.experts.3.up_proj"),
            UnsupportedError,
            r"to '.*experts\.3\.up_proj'",
        ),
        (renamed("o_proj.lora_B.weight", "o_proj.lora_B.bias"), UnsupportedError, r"tensor '.*lora_B\.bias'"),
        (lambda tensors: {}, ValueError, "no tensors"),
    ],
)
def test_a_wrong_adapter_is_refused_by_name(saved, tmp_path, edit, error, message):
    settings = json.loads((saved / "adapter_config.json").read_text())
    tensors = load_file(saved / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps(settings | edit if isinstance(edit, dict) else settings)
    )
    save_file(tensors if isinstance(edit, dict) else edit(tensors), tmp_path / "adapter_model.safetensors")
    with pytest.raises(error, match=message):
        Model(saved / "model.gguf", lora=tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_of_the_output_matrix_is_refused_by_name(saved, tmp_path):
    adapted(load_gguf(saved / "model.gguf")[0], ["q_proj", "lm_head"]).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="applies no adapter to 'lm_head'"):
        Model(saved / "model.gguf", lora=tmp_path)


def test_another_architecture_is_named_before_its_vocabulary(tmp_path, capsys):
    path, keys = tmp_path / "t5.gguf", {"tokenizer.ggml.model": "t5", "tokenizer.ggml.tokens": ["a"]}
    write_file(path, "t5encoder", keys, {"a": (np.zeros(4, np.float32), Type.F32)})
    with pytest.raises(UnsupportedError, match="got 't5encoder'"):
        Model(path)
    assert main(["run", str(path), "hello"]) == 1
    assert "got 't5encoder'" in capsys.readouterr().err


def test_a_wrong_gguf_file_is_refused_by_name(saved, tmp_path):
    path, recipe = saved / "model.gguf", RECIPES["qwen2moe"]
    with pytest.raises(ValueError, match="for a model of the architecture 'llama', not 'qwen2moe'"):
        Model(path, lora=as_llama_cpp_converts(saved, recipe, architecture="llama"))
    with pytest.raises(ValueError, match="expected an adapter, got a language model"):
        Model(path, lora=path)
    for load in (Model, load_gguf):
        with pytest.raises(UnsupportedError, match="got an adapter; give it as --lora"):
            load(as_llama_cpp_converts(saved, recipe))
    with pytest.raises(FileNotFoundError):
        Model(path, lora=tmp_path / "missing")
    for target, rows, banks in (
        ("output", VOCABULARY, ()),
        ("blk.1.ffn_gate_inp", 6, ()),
        ("blk.0.ffn_up_exps", 288, (6,)),
    ):
        shapes = {"a": (*banks, 4, 256), "b": (*banks, rows, 4)}
        tensors = {
            f"{target}.weight.lora_{side}": (np.ones(shape, np.float32), Type.F32)
            for side, shape in shapes.items()
        }
        write_file(
            tmp_path / "other.gguf", "qwen2moe", {"general.type": "adapter", "adapter.type": "lora"}, tensors
        )
        with pytest.raises(UnsupportedError, match=f"applies no adapter to .*'{target}'"):
            Model(path, lora=tmp_path / "other.gguf")
