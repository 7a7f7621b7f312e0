"""Each tuner of PEFT either works on packed weights as on decoded ones, or is refused and changes nothing."""

import copy
import dataclasses
import warnings

import peft
import pytest
import torch
from calls import assert_close, weights
from native_models import RECIPES
from test_adapters import ATTENTION, EVERY, IDS, adapted
from whole_models import write_whole_model

from gatefuse import Packed, UnsupportedError, dequantize
from gatefuse.torch import PackedLinear, load_gguf

WORKING = {
    **{name: {} for name in ("LORA", "BEFT", "GRALORA", "LILY", "MISS", "OFT", "PVERA", "RANDLORA")},
    **{name: {} for name in ("ROAD", "VERA")},
    "ADALORA": {"total_step": 5},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 20},
    "IA3": {"feedforward_modules": []},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 20},
}
# BOFT compiles an extension, AdaMSS needs scikit-learn, and the others adapt no linear layer.
LEFT_OUT = ("BOFT", "ADAMSS", "ADAPTION_PROMPT", "SHADOW")
REFUSED = [
    name.value
    for name, kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if "target_modules" in {field.name for field in dataclasses.fields(kind)}
    and name not in (*WORKING, *LEFT_OUT)
]


def layers():
    """A dense layer comes first, as it may in a model. F8 has bytes in the very shape of its values."""
    formats = weights("Q8_0", 64, 64)[0], Packed(torch.randint(48, (64, 64), dtype=torch.uint8), "F8_E4M3")
    packed = (PackedLinear(one, torch.randn(64), precision="exact") for one in formats)
    return torch.nn.Sequential(torch.nn.Linear(64, 64), *packed)


def decoded(model):
    dense = torch.nn.Sequential(copy.deepcopy(model[0]), torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    for index, kind in ((1, "Q8_0"), (2, "F8_E4M3")):
        values = dequantize(Packed(model[index].weight.data, kind))
        dense[index].load_state_dict({"weight": values, "bias": model[index].bias})
    return dense


def tuned(model, name, **settings):
    torch.manual_seed(0)
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name](**{"target_modules": ["0", "1", "2"]} | settings)
    return peft.get_peft_model(model, config).eval()


def assert_same_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", WORKING)
@torch.no_grad()
def test_a_tuner_works_and_its_merge_is_refused(name):
    packed, x = layers(), torch.randn(3, 64)
    dense, model = (tuned(one, name, **WORKING[name]) for one in (decoded(packed), packed))
    before = dense(x)
    for key, tensor in dense.named_parameters():
        if tensor.requires_grad:
            model.get_parameter(key).copy_(tensor.add_(torch.randn(tensor.shape) / 4))
    assert (dense(x) - before).norm() > 0.01 * before.norm()
    assert_close(model(x).numpy(), dense(x).numpy())
    expected, state = model(x), copy.deepcopy(model.state_dict())
    for merge in (model.merge_and_unload, model.merge_adapter, packed[1].merge, packed[2].merge):
        for safe_merge in (False, True):
            with pytest.raises(NotImplementedError, match="cannot be merged into packed weights"):
                merge(safe_merge=safe_merge)
    assert_same_state(model, state)
    assert torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore:.*corda_config")
@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        *((name, {}, name) for name in REFUSED),
        *(
            ("LORA", {"init_lora_weights": start}, start)
            for start in ("pissa", "pissa_niter_2", "olora", "corda", "mica", "orthogonal", "lora_ga")
        ),
        ("LORA", {"use_dora": True}, "use_dora"),
        ("LORA", {"kasa_config": peft.KasaConfig()}, "kasa_config"),
        ("LORA", {"target_modules": ["0"], "modules_to_save": ["1"]}, "modules_to_save"),
        ("LORA", {"target_modules": ["0"], "target_parameters": ["1.weight"]}, "target_parameters"),
        ("MISS", {"init_weights": "bat"}, "bat"),
    ],
)
def test_a_tuner_that_needs_floats_is_refused_before_it_changes_anything(name, settings, named):
    model = layers()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(UnsupportedError, match=f"^1: .*{named}.* needs weights in floats"):
        tuned(model, name, **settings)
    assert_same_state(model, state)


def test_a_dense_layer_beside_packed_ones_takes_any_tuner_and_merges():
    model, x = tuned(layers(), "LOHA", target_modules=["0"], init_weights=False), torch.randn(3, 64)
    expected = model(x).detach().numpy()
    assert_close(model.merge_and_unload()(x).detach().numpy(), expected)


def test_a_whole_model_keeps_its_bytes(tmp_path):
    write_whole_model(tmp_path / "model.gguf", RECIPES["llama"])
    model = load_gguf(tmp_path / "model.gguf")[0]
    state = copy.deepcopy(model.state_dict())
    for settings in ({"trainable_token_indices": [1]}, {"target_modules": ["embed_tokens"]}):
        with pytest.raises(UnsupportedError, match=r"model\.embed_tokens: .* needs weights in floats"):
            tuned(model, "LORA", **{"target_modules": ATTENTION} | settings)
    model = tuned(model, "IA3", target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False)
    with pytest.raises(NotImplementedError, match="cannot be merged into packed weights"):
        copy.deepcopy(model).merge_and_unload()
    assert_same_state(model.unload(), state)


@pytest.mark.filterwarnings("ignore:.*did not match any")
@pytest.mark.parametrize("name", ["qwen35moe", "qwen2moe", "qwen3moe"])
def test_targets_among_the_experts_give_a_warning(tmp_path, name):
    write_whole_model(tmp_path / "model.gguf", RECIPES[name])
    with pytest.warns(Warning, match="down_proj"):
        adapted(load_gguf(tmp_path / "model.gguf")[0], EVERY)
    with warnings.catch_warnings(action="error"):
        adapted(load_gguf(tmp_path / "model.gguf")[0], ATTENTION)


def by_peft(model, folder):
    return peft.PeftModel.from_pretrained(model, folder)


def as_second_adapter(model, folder):
    model = tuned(model, "LORA", target_modules=["q_proj"])
    model.load_adapter(folder, "second")
    model.set_adapter("second")
    return model


def by_transformers(model, folder):
    model.load_adapter(folder)
    return model


@pytest.mark.filterwarnings("ignore:.*(take no adapter|no parameter was matched|did not match any)")
@pytest.mark.parametrize("name", ["qwen35moe", "qwen2moe", "qwen3moe"])
@torch.no_grad()
def test_an_adapter_of_the_dense_model_is_applied_whole_or_refused_by_name(tmp_path, name):
    dense = write_whole_model(tmp_path / "model.gguf", RECIPES[name])
    adapted(copy.deepcopy(dense), EVERY).save_pretrained(tmp_path / "every")
    dense = adapted(dense, ATTENTION)
    dense.save_pretrained(tmp_path / "attention")
    for load in (by_peft, as_second_adapter, by_transformers):
        model, other = (load_gguf(tmp_path / "model.gguf", precision="exact")[0] for _ in range(2))
        before = model(IDS).logits
        with pytest.raises(UnsupportedError, match=r"adapter's tensor '.*layers\.0\.mlp\.\w*expert"):
            load(model, str(tmp_path / "every"))
        assert torch.equal(model(IDS).logits, before)
        actual = load(other, str(tmp_path / "attention"))(IDS).logits
        assert_close(actual[0].numpy(), dense(IDS).logits[0].numpy(), 1e-2)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("has_bytes", [False, True])
@pytest.mark.parametrize("load", [by_peft, by_transformers])
@torch.no_grad()
def test_an_adapter_that_saved_the_dense_head_is_refused_and_changes_nothing(tmp_path, load, has_bytes):
    dense = write_whole_model(tmp_path / "model.gguf", RECIPES["qwen3moe"])
    shape = dense.lm_head.weight.shape
    adapter = adapted(dense, ["q_proj", "lm_head"])
    adapter.save_pretrained(tmp_path)
    model, other = (load_gguf(tmp_path / "model.gguf", precision="exact")[0] for _ in range(2))
    if has_bytes:
        model.lm_head = PackedLinear(Packed(torch.randint(48, shape, dtype=torch.uint8), "F8_E4M3"))
    before = model(IDS).logits
    with pytest.raises((ValueError, RuntimeError), match=r"lm_head.*expected packed bytes|mismatched_sizes"):
        load(model, str(tmp_path))
    assert torch.equal(model(IDS).logits, before)
    adapter.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_close(load(other, str(tmp_path))(IDS).logits[0].numpy(), adapter(IDS).logits[0].numpy(), 1e-2)
