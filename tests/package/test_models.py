"""load_gguf, against transformers' own models on the decoded weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from calls import assert_close
from model_files import Type
from torch.utils._python_dispatch import TorchDispatchMode
from whole_models import RECIPES, VOCABULARY, with_vocabulary, write_whole_model

import gatefuse
from gatefuse import _native
from gatefuse.torch import load_gguf
from gatefuse.torch._configuration import COUNTERPARTS

IDS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=RECIPES)
def model_pair(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    return path, write_whole_model(path, RECIPES[request.param])


def test_logits_and_generation_match(model_pair, torch_device):
    path, dense = model_pair
    model, tokenizer = load_gguf(path, torch_device, dtype=torch.float32, precision="exact")
    assert type(model) is type(dense)
    assert tokenizer is None
    assert_close(model(IDS.to(torch_device)).logits.cpu().numpy(), dense(IDS).logits.numpy(), 1e-2)
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    generated = model.generate(IDS.to(torch_device), **options)
    expected = dense(generated.sequences.cpu()).logits[:, -5:-1]
    assert_close(torch.stack(generated.logits, dim=1).cpu().numpy(), expected.numpy(), 1e-2)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16])
def test_fast_precision_and_short_floats_stay_near(model_pair, torch_device, dtype):
    path, dense = model_pair
    model = load_gguf(path, torch_device, dtype=dtype)[0]
    logits, expected = model(IDS.to(torch_device)).logits, dense(IDS).logits
    assert (
        logits.dtype == model.dtype == (dtype or (torch.float32 if torch_device == "cpu" else torch.bfloat16))
    )
    # The median, since rounding may send a token to another expert.
    assert ((logits.cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 6e-2


class LargestFloats(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options)
        if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
            self.values = max(self.values, result.numel())
        return result


def test_the_weights_are_never_dense(model_pair):
    path, dense = model_pair
    with LargestFloats() as largest:
        model = load_gguf(path)[0]
    assert 0 < largest.values <= 512
    assert sum(parameter.nbytes for parameter in model.parameters()) < path.stat().st_size
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == dense.config.tie_word_embeddings
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_a_model_round_trips_moves_and_compiles(tmp_path, torch_device):
    write_whole_model(tmp_path / "model.gguf", RECIPES["granitemoe"])
    before = (tmp_path / "model.gguf").read_bytes()
    first, second = (load_gguf(tmp_path / "model.gguf")[0] for _ in range(2))
    for parameter in second.parameters():
        parameter.zero_()
    second.load_state_dict(first.state_dict())
    assert (tmp_path / "model.gguf").read_bytes() == before
    for model in (first, second):
        model.set_attn_implementation("eager")  # under tracing, PyTorch's own may take another kernel
    ids = IDS.to(torch_device)
    compiled = torch.compile(second.to(torch_device), fullgraph=True, backend="eager")
    assert torch.equal(compiled(ids).logits, first.to(torch_device)(ids).logits)


def test_every_architecture_has_a_counterpart():
    """tests/peers compares each with transformers, from what llama.cpp's converter writes."""
    assert set(COUNTERPARTS) == set(_native.architectures())


def test_parameters_are_counted_as_decoded(model_pair):
    path, dense = model_pair
    model = load_gguf(path)[0]
    assert model.num_parameters() == dense.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == dense.num_parameters(exclude_embeddings=True)
    assert model.num_parameters(only_trainable=True) == 0


def test_the_options_of_transformers_work_or_say_why_not(tmp_path):
    dense = write_whole_model(tmp_path / "model.gguf", RECIPES["qwen2moe"])
    model = load_gguf(tmp_path / "model.gguf", precision="exact", attn_implementation="eager")[0]
    found, expected = (
        model(IDS, output_router_logits=True, output_attentions=True),
        dense(IDS, output_router_logits=True),
    )
    assert len(found.attentions) == 2
    assert_close(*(torch.stack(one.router_logits).flatten(1).numpy() for one in (found, expected)), 1e-2)
    assert torch.isclose(found.aux_loss, expected.aux_loss, rtol=1e-2)
    with pytest.raises(NotImplementedError, match="transformers cannot load packed weights"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    write_whole_model(tmp_path / "granite.gguf", RECIPES["granitemoe"])
    with pytest.raises(NotImplementedError, match="transformers records none in GraniteMoeForCausalLM"):
        load_gguf(tmp_path / "granite.gguf")[0](IDS, output_router_logits=True)


def test_heads_may_have_a_size_that_the_engine_refuses(tmp_path):
    recipe = RECIPES["qwen3moe"]
    settings = recipe.settings | {"num_attention_heads": 8, "head_dim": 20}
    keys = {"attention.head_count": 8, "attention.key_length": 20}
    dense = write_whole_model(tmp_path / "model.gguf", replace(recipe, settings=settings, keys=keys))
    model, _ = load_gguf(tmp_path / "model.gguf", precision="exact")
    assert_close(model(IDS).logits.numpy(), dense(IDS).logits.numpy(), 1e-2)


def test_text_in_and_text_out(tmp_path):
    write_whole_model(tmp_path / "model.gguf", RECIPES["qwen3moe"], with_vocabulary)
    model, tokenizer = load_gguf(tmp_path / "model.gguf")
    assert tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<|stop|>", "<|im_end|>"]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hello"}])["input_ids"]
    assert tokenizer.convert_ids_to_tokens(chat) == ["<|start|>", "hello", "<|stop|>"]
    prompts = ["hello hello 12", "é"]
    output = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=3)
    texts = tokenizer.batch_decode(output[:, :-3], skip_special_tokens=True)
    assert texts == prompts


def keys_with(**changes):
    return lambda keys, tensors: keys.update(
        {key.replace("__", "."): value for key, value in changes.items()}
    )


def tensor_with(name, shape, kind=Type.F32):
    data = np.zeros(shape, np.float32 if kind == Type.F32 else np.uint8)
    return lambda keys, tensors: tensors.update({name: (data, kind)})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (keys_with(general__architecture="mamba"), "architectures .*got 'mamba'$"),
        (keys_with(general__architecture="clip"), "got the image or sound encoder of a language model"),
        (keys_with(llama__rope__scaling__type="longrope"), "scaling.type': .*got 'longrope'"),
        (keys_with(llama__rope__dimension_count=32), "dimension_count: expected 64, got 32"),
        (keys_with(llama__attention__head_count=0), "head_count': expected an integer from 1 .*got 0"),
        (keys_with(llama__block_count=10**9), "block_count': expected an integer from 1 to"),
        (keys_with(llama__block_count=3), "'blk.2.attn_norm.weight' is missing"),
        (keys_with(llama__expert_used_count=7), "expert_used_count"),
        (lambda keys, tensors: keys.pop("llama.embedding_length"), "embedding_length' is missing"),
        (lambda keys, tensors: tensors.pop("blk.1.attn_v.weight"), "'blk.1.attn_v.weight' is missing"),
        (tensor_with("blk.0.attn_k.weight", (64, 256)), r"attn_k.weight: expected shape \[128, 256\], got"),
        (tensor_with("blk.0.attn_sinks.weight", 4), "no use for the tensor 'blk.0.attn_sinks.weight'"),
        (tensor_with("output.weight", (VOCABULARY, 292), Type.Q8_K), "output.weight: .*got Q8_K"),
        (keys_with(tokenizer__ggml__tokens=["a"], tokenizer__ggml__model="bert"), "got 'bert'"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_the_cause(tmp_path, edit, message):
    write_whole_model(tmp_path / "model.gguf", RECIPES["mixtral"], edit)
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        load_gguf(tmp_path / "model.gguf")


@pytest.mark.parametrize("option", [{"device": "vulkan"}, {"dtype": torch.int8}, {"precision": "best"}])
def test_a_wrong_option_is_named(layer_file, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}: expected"):
        gatefuse.torch.load_gguf(layer_file, **option)
