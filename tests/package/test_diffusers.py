"""load_transformer, against diffusers' own models on the decoded weights."""

import copy
from pathlib import Path

import accelerate
import diffusers
import numpy as np
import peft
import pytest
import torch
from calls import assert_close, weights
from diffusion_models import (
    KINDS,
    pipeline_of,
    random_lora,
    write_flux_folder,
    write_published_flux,
    write_transformer,
)
from guides import run_examples
from model_files import Type
from safetensors.torch import save_file
from test_torch_ops import Recorder
from whole_models import RECIPES, write_whole_model

import gatefuse
from gatefuse.diffusers import load_transformer, pack_linears
from gatefuse.llm import Model
from gatefuse.torch import PackedLinear, load_gguf

EXACT = {"dtype": torch.float32, "precision": "exact"}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pair(folder, name, **options):
    dense = write_transformer(folder, name)
    return load_transformer(folder / "model.gguf", folder, **EXACT | options), dense


def results(model, inputs, device="cpu"):
    moved = {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
    parts = model(**moved, return_dict=False)
    return torch.cat([part.flatten() for part in parts])[None].float().detach().cpu().numpy()


@pytest.mark.parametrize("name", KINDS)
def test_each_model_matches_and_stays_packed(tmp_path, name, torch_device):
    dense, inputs = write_transformer(tmp_path, name), KINDS[name].inputs()
    model = load_transformer(tmp_path / "model.gguf", tmp_path, device=torch_device, **EXACT)
    assert type(model) is type(dense)
    assert sum(tensor.nbytes for tensor in model.parameters()) < dense.num_parameters() * 1.2
    assert model.num_parameters() == dense.num_parameters()
    assert_close(results(model, inputs, torch_device), results(dense, inputs), 3e-3)
    short = load_transformer(tmp_path / "model.gguf", dense.config | {"_class_name": type(dense).__name__})
    rounded = {
        key: value.bfloat16() if key.endswith(("states", "projections")) else value
        for key, value in inputs.items()
    }
    assert short.dtype == torch.bfloat16
    assert_close(results(short.to(torch_device), rounded, torch_device), results(dense, inputs), 5e-2)


@pytest.mark.parametrize("name", ["minimax", "wan"])
def test_diffusers_reads_the_same_file_alike(tmp_path, name):
    model, inputs = pair(tmp_path, name)[0], KINDS[name].inputs()
    theirs = type(model).from_single_file(
        str(tmp_path / "model.gguf"),
        config=str(tmp_path),
        subfolder="transformer",
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
    )
    assert_close(results(model, inputs), results(theirs, inputs), 3e-3)


def test_flux_with_its_publisher_s_names_gets_each_row_in_its_place(tmp_path):
    settings, tensors = write_published_flux(tmp_path)
    model = load_transformer(tmp_path / "model.gguf", settings, **EXACT)
    found = dict(model.named_parameters())
    assert found.keys() == tensors.keys()
    for name, (data, _) in tensors.items():
        assert np.array_equal(found[name].numpy(), data), name
    assert np.isfinite(results(model, KINDS["flux"].inputs() | {"guidance": torch.tensor([3.5])})).all()


@pytest.mark.parametrize("name", ["minimax", "minimax image"])
def test_minimax_blocks_run_on_the_fused_operators(tmp_path, name):
    model = pair(tmp_path, name)[0]
    with Recorder() as recorder:
        results(model, KINDS[name].inputs())
    names = [op.name().removeprefix("gatefuse::") for op, _, _ in recorder.calls]
    assert [names.count(one) for one in ("norm", "qk_norm_rope", "attention", "gated_activation")] == [3] * 4


def with_loras(model, count):
    """Two layers of each block get all of them, and the others only the first."""
    torch.manual_seed(2)
    for index in range(count):
        targets = (
            ["to_q", "net.2"] if index else ["to_q", "to_v", "to_out.0", "net.0.proj", "adaln_proj.linear"]
        )
        model.add_adapter(peft.LoraConfig(r=4 + index, target_modules=targets), str(index))
    generator = torch.Generator().manual_seed(3)
    for name, tensor in model.named_parameters():
        if "lora" in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 16)
    model.set_adapters([str(index) for index in range(count)], [1.0, 0.5, 2.0][:count])
    return model


def test_several_loras_on_the_fused_blocks(tmp_path, torch_device):
    (model, dense), inputs = pair(tmp_path, "minimax", device=torch_device), KINDS["minimax"].inputs()
    before = results(dense, inputs)
    inputs["attention_kwargs"] = {"scale": 0.8}
    expected = results(with_loras(dense, 3), inputs)
    assert np.linalg.norm(expected - before) > 0.05 * np.linalg.norm(before)
    assert_close(results(with_loras(model, 3), inputs, torch_device), expected, 3e-3)
    model.disable_adapters()
    assert_close(results(model, inputs, torch_device), before, 3e-3)


@pytest.mark.parametrize("count", [1, 3])
def test_the_fused_blocks_with_loras_under_autocast(tmp_path, torch_device, count):
    (model, dense), inputs = pair(tmp_path, "minimax", device=torch_device), KINDS["minimax"].inputs()
    model, expected = with_loras(model, count), results(with_loras(dense, count), inputs)
    with torch.autocast(torch_device, torch.bfloat16):
        assert_close(results(model, inputs, torch_device), expected, 5e-2)


@pytest.mark.parametrize("part", ["to_out.0", "to_q"])
def test_a_fused_block_with_a_dense_layer_under_autocast(tmp_path, torch_device, part):
    """A file may hold any matrix in floats, and autocast gives such a layer's result another type."""
    (model, dense), inputs = pair(tmp_path, "minimax"), KINDS["minimax"].inputs()
    for name, layer in dense.named_modules():
        if name.endswith(part):
            model.set_submodule(name, layer)
    expected = results(dense, inputs)
    with torch.autocast(torch_device, torch.bfloat16):
        assert_close(results(model.to(torch_device), inputs, torch_device), expected, 5e-2)


def test_a_lora_of_a_diffusion_model_trains(tmp_path):
    inputs, found = KINDS["minimax"].inputs(), []
    for model in pair(tmp_path, "minimax"):
        with_loras(model, 1).enable_gradient_checkpointing()
        with torch.enable_grad():
            model(**inputs).sample.square().mean().backward()
        found.append(torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad])[None])
    assert_close(found[0].numpy(), found[1].numpy(), 5e-3)


def test_the_guide_runs(tmp_path, monkeypatch):
    write_flux_folder(tmp_path / "flux").rename(tmp_path / "flux.gguf")
    save_file(random_lora("flux"), tmp_path / "style.safetensors")
    monkeypatch.chdir(tmp_path)
    assert run_examples(Path(__file__).parents[2] / "docs/diffusion.md") > 0


@pytest.mark.parametrize("name", ["flux", "qwen_image", "wan", "minimax"])
def test_a_pipeline_gives_the_same_picture_before_and_after_load_lora_weights(tmp_path, name):
    lora, pictures = random_lora(name), []
    for model in pair(tmp_path, name):
        pipeline, draw = pipeline_of(name, model)
        before = draw()
        pipeline.load_lora_weights(dict(lora))
        pictures.append((before, draw()))
    assert np.abs(pictures[1][0] - pictures[1][1]).max() > 4 / 255
    for actual, expected in zip(*pictures, strict=True):
        assert np.abs(actual - expected).max() < 0.5 / 255


def test_the_pipeline_of_minimax_s_image_model_gives_the_same_picture(tmp_path):
    """It has no load_lora_weights, and it rounds to whole levels, so a few values may fall the other way."""
    actual, expected = (pipeline_of("minimax image", model)[1]() for model in pair(tmp_path, "minimax image"))
    levels = np.rint(255 * np.abs(actual - expected))
    assert expected.std() > 8 / 255
    assert levels.max() <= 1
    assert levels.mean() < 0.05


@pytest.mark.parametrize("name", ["flux", "wan", "minimax"])
def test_fusing_is_refused_and_changes_nothing(tmp_path, name):
    (model, dense), inputs = pair(tmp_path, name), KINDS[name].inputs()
    pack_linears(
        dense, {key: weights("Q8_0", 256, 256)[0] for key in dense.state_dict() if "to_k.weight" in key}
    )
    for one in (model, dense):
        one.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_k"], init_lora_weights=False))
        expected = results(one, inputs)
        attention = next(module for module in one.modules() if hasattr(module, "to_k"))
        for fuse in (one.fuse_qkv_projections, attention.fuse_projections):
            with pytest.raises(NotImplementedError, match="packed projections cannot be joined"):
                fuse()
        with pytest.raises(NotImplementedError, match="fuse_lora: a LoRA cannot be merged"):
            pipeline_of(name, one)[0].fuse_lora(lora_scale=0.5)
        np.testing.assert_array_equal(results(one, inputs), expected)


@pytest.mark.parametrize("way", ["sequential", "block_level", "leaf_level"])
def test_offloading(tmp_path, torch_device, way):
    (model, dense), inputs = pair(tmp_path, "minimax"), KINDS["minimax"].inputs()
    model, expected = with_loras(model, 2), results(with_loras(dense, 2), inputs)
    if way == "sequential":  # as enable_sequential_cpu_offload does it
        accelerate.cpu_offload(model, torch.device(torch_device), offload_buffers=True)
    else:
        model.enable_group_offload(torch.device(torch_device), offload_type=way, num_blocks_per_group=1)
    for _ in range(2):
        assert_close(results(model, inputs, torch_device), expected, 3e-3)


def test_a_pipeline_offloads_whole_models(tmp_path, cuda):
    pictures = []
    for model in pair(tmp_path, "flux"):
        pipeline, draw = pipeline_of("flux", model)
        pipeline.enable_model_cpu_offload()
        pictures.append(draw(cuda))
        assert model.device.type == "cpu"
    assert np.abs(pictures[0] - pictures[1]).max() < 1 / 255


@pytest.mark.parametrize("name", ["minimax", "flux"])
def test_a_model_with_a_lora_compiles_whole(tmp_path, name):
    model, inputs = pair(tmp_path, name)[0], KINDS[name].inputs()
    expected = results(with_loras(model, 1), inputs)
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, inputs), expected, 1e-4)


def test_any_model_s_layers_can_be_packed():
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.Linear(64, 8)), torch.randn(3, 256)
    (packed, values), (wrong, _) = weights("Q4_K", 64, 256), weights("Q8_0", 9, 64)
    model[0].weight.copy_(torch.from_numpy(values))
    expected = model(x)
    with pytest.raises(ValueError, match=r"1\.weight: expected shape \[8, 64\], got \[9, 64\]"):
        pack_linears(model, {"0.weight": packed, "1.weight": wrong})
    with pytest.raises(ValueError, match=r"linear layers, got 'first\.weight'"):
        pack_linears(model, {"first.weight": packed})
    assert not isinstance(model[0], PackedLinear)
    pack_linears(model, {"0.weight": packed}, precision="exact")
    assert isinstance(model[0], PackedLinear)
    assert_close(model(x).numpy(), expected.numpy())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("proj_out.bias"), "not those of a FluxTransformer2DModel"),
        (lambda tensors: tensors.update(more=tensors["proj_out.bias"]), "no use for the tensor 'more'"),
        (
            lambda tensors: tensors.update({"proj_out.weight": tensors["context_embedder.weight"]}),
            r"proj_out\.weight: expected shape \[16, 256\], got \[256, 64\]",
        ),
        (
            lambda tensors: tensors.update({"proj_out.weight": (np.zeros((16, 292), np.uint8), Type.Q8_K)}),
            r"proj_out\.weight: .*got Q8_K",
        ),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(tmp_path, edit, message):
    write_transformer(tmp_path, "flux", edit)
    with pytest.raises(ValueError, match=rf"model\.gguf: .*{message}"):
        load_transformer(tmp_path / "model.gguf", tmp_path)


def test_each_loader_says_what_another_kind_of_file_is(tmp_path):
    write_whole_model(tmp_path / "text.gguf", RECIPES["llama"])
    model = pair(tmp_path, "flux")[0]
    with pytest.raises(gatefuse.UnsupportedError, match=r"got a language model \('llama'\); run it with"):
        load_transformer(tmp_path / "text.gguf", tmp_path)
    for load in (load_gguf, Model):
        with pytest.raises(gatefuse.UnsupportedError, match=r"got a diffusion model \(flux\); load it with"):
            load(tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="name its repository or folder as config"):
        load_transformer(tmp_path / "model.gguf")
    with pytest.raises(NotImplementedError, match="cannot load packed weights"):
        model.save_pretrained(tmp_path / "saved")
