"""The native decoder's logits, against transformers on the decoded weights."""

import math

import numpy as np
import pytest
import torch
from native_models import RECIPES
from numpy_moe import row_errors
from whole_models import VOCABULARY, with_vocabulary, write_whole_model

from gatefuse.llm import Model, perplexity

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()


@pytest.fixture(scope="module", params=RECIPES)
def model_pair(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    return path, write_whole_model(path, RECIPES[request.param], with_vocabulary)


def test_logits_match_transformers(model_pair, device):
    path, dense = model_pair
    expected = dense(torch.tensor([IDS])).logits[0].numpy()
    errors = row_errors(Model(path, device=device, precision="exact").logits(IDS), expected)
    # Rounding may send one token to another expert.
    assert np.sort(errors)[-2] < 1e-2
    assert np.median(row_errors(Model(path, device=device).logits(IDS), expected)) < 6e-2


def test_greedy_steps_follow_transformers(model_pair, device):
    path, dense = model_pair
    model = Model(path, device=device, precision="exact")
    reply = model.stream("hello hello 12", raw=True, temperature=0, max_tokens=12)
    assert "".join(piece.text for piece in reply) == reply.text
    prompt = model.tokenizer.encode("hello hello 12")
    logits = dense(torch.tensor([prompt + reply.ids])).logits[0, len(prompt) - 1 : -1]
    assert len(logits) > 0
    shortfalls = logits.max(dim=1).values - logits[range(len(logits)), reply.ids]
    assert shortfalls.max() < 1e-2 * logits.std()


def test_perplexity_is_that_of_the_second_halves(model_pair):
    path, dense = model_pair
    model, text = Model(path, device="cpu", precision="exact"), "the quick weights, 0123 hello " * 2
    ids = model.tokenizer.encode(text)
    windows = torch.tensor(ids[: len(ids) // 16 * 16]).reshape(-1, 16)
    loss = torch.nn.functional.cross_entropy(dense(windows).logits[:, 8:-1].transpose(1, 2), windows[:, 9:])
    assert perplexity(model, text, window=16) == pytest.approx(math.exp(loss), rel=1e-2)
