"""The kinds of prompt, and the settings that shape an answer or end it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_llm_generation import GREEDY, edited_model

from gatefuse.llm import Chat, Model
from gatefuse.llm._stops import Stops

LETTERS = list(range(64, 90))  # a to z
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return edited_model(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def model(path):
    return Model(path, device="cpu", batch_invariant=True)


def test_messages_and_ids_are_prompts(model):
    plain, raw = model.generate("hello", **GREEDY), model.generate("hello 12", raw=True, **GREEDY)
    ids = model.tokenizer.encode("hello 12")
    assert model.generate(HELLO, **GREEDY) == model.stream(HELLO, **GREEDY).wait().text == plain
    assert model.generate(ids, **GREEDY) == model.generate(np.array(ids), **GREEDY) == raw
    assert model.generate(iter([HELLO, ids, "hello"]), **GREEDY) == [plain, raw, plain]
    assert (
        model.generate(HELLO, system="x", **GREEDY) == model.generate("hello", system="x", **GREEDY) != plain
    )
    assert model.generate([]) == []
    assert [(reply.text, reply.ending) for reply in model.replies(HELLO, **GREEDY)] == [(plain, "max_tokens")]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (HELLO[0], {}, "prompt: expected a string, a list of messages or a list of token ids, got dict"),
        (b"hello", {}, "got bytes"),
        ([1, 288], {}, "prompt: expected an integer from 0 to 287, got 288"),
        ([*HELLO, "hello"], {}, "messages: expected dicts"),
        ([{"content": "hello"}], {}, "role: expected a string"),
        ([{"role": "user", "content": ["hello"]}], {}, "content: expected a string"),
        (HELLO, {"raw": True}, "messages need the chat template"),
        ([{"role": "system", "content": "x"}, *HELLO], {"system": "y"}, "begin with one already"),
        ([1], {"template_options": {"a": 1}}, "a raw prompt has no template"),
        (HELLO, {"template_options": {"messages": []}}, "messages is no option"),
        (HELLO, {"template_options": {"when": object()}}, "when: expected a string"),
    ],
)
def test_a_wrong_prompt_is_named(model, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(prompt, **options)


def test_options_reach_the_template(path):
    template = "{{ messages[-1].content }}{{ '<think>' if enable_thinking is not false }}"
    model = Model(path, device="cpu", chat_template=template)
    for begin in (model.stream, Chat(model).send):
        assert begin("hello", **GREEDY).wait().text == ""
        reply = begin("hello", template_options={"enable_thinking": False}, **GREEDY).wait()
        assert (reply.thinking, reply.ids) == ("", model.stream("hello", raw=True, **GREEDY).wait().ids)


@given(st.lists(st.text("abé", max_size=4)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_a_text_ends_before_its_first_stop_however_it_is_cut(pieces, strings):
    whole = "".join(pieces)
    endings = (
        (whole[:end], stop) for end in range(len(whole) + 1) for stop in sorted(strings, key=len)[::-1]
    )
    text, found = next(((text, stop) for text, stop in endings if text.endswith(stop)), (whole, None))
    stops = Stops(strings)
    assert "".join(map(stops.feed, pieces)) + stops.finish() == text.removesuffix(found or "")
    assert stops.found == found


def test_a_stop_string_across_tokens_ends_an_answer(model):
    settings = {"seed": 1, "temperature": 2, "max_tokens": 40, "allowed_tokens": LETTERS}
    whole = model.generate("hello", **settings)
    stop = whole[10:14]
    start = whole.index(stop)
    streamed = model.stream("hello", stop=["NEVER", stop], **settings)
    assert "".join(piece.text for piece in streamed) == whole[:start]
    for reply in (streamed, *model.replies(["hello"] * 20, stop=stop, **settings)):
        assert (reply.text, reply.ending, reply.stop_string) == (whole[:start], "stop", stop)
        assert len(reply.ids) == start + 4
    assert model.generate("hello", stop=whole[-2:] + "!", **settings) == whole


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"presence_penalty": -2.0},
        {"frequency_penalty": 1.5},
        {"logit_bias": {70: 2.5, 71: -math.inf}},
    ],
)
def test_penalties_and_biases_change_the_logits_as_defined(model, settings):
    prompt, allowed, common = [64, 65, 66], LETTERS[:8], {"temperature": 0, "max_tokens": 12}
    answer = model.stream(prompt, allowed_tokens=allowed, **common, **settings).wait().ids
    assert answer != model.stream(prompt, allowed_tokens=allowed, **common).wait().ids
    for count, row in enumerate(model.logits(prompt + answer[:-1], len(answer))):
        for token, bias in settings.get("logit_bias", {}).items():
            row[token] += bias
        seen, factor = list({*prompt, *answer[:count]}), settings.get("repetition_penalty", 1)
        row[seen] = np.where(row[seen] > 0, row[seen] / factor, row[seen] * factor)
        times = np.bincount(answer[:count], minlength=len(row))
        row -= (times > 0) * settings.get("presence_penalty", 0) + times * settings.get(
            "frequency_penalty", 0
        )
        assert answer[count] == allowed[row[allowed].argmax()]


def test_the_files_repetition_penalty_applies(model, tmp_path):
    stored = Model(
        edited_model(tmp_path, **{"general.sampling.penalty_repeat": 3.0}), batch_invariant=True, device="cpu"
    )
    settings = {"temperature": 0, "max_tokens": 12, "allowed_tokens": LETTERS[:8]}
    plain = model.generate("abc", **settings)
    assert (
        stored.generate("abc", **settings) == model.generate("abc", repetition_penalty=3, **settings) != plain
    )
    assert stored.generate("abc", repetition_penalty=1, **settings) == plain


def test_log_probabilities_are_those_of_the_logits(model):
    reply = model.stream([1, 2, 3], seed=1, temperature=2, max_tokens=5, log_probabilities=3).wait()
    logits = model.logits([1, 2, 3, *reply.ids[:-1]], 5).astype(np.float64)
    rows = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for row, number, token in zip(rows, reply.ids, reply.log_probabilities, strict=True):
        assert (token.id, token.value) == (number, pytest.approx(row[number], abs=1e-4))
        assert list(token.likeliest) == np.argsort(-row)[:3].tolist()
        assert list(token.likeliest.values()) == pytest.approx(row[list(token.likeliest)], abs=1e-4)
    assert model.stream([1, 2, 3], max_tokens=5).wait().log_probabilities == []


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": float("nan")},
        {"top_p": 2},
        {"top_k": -1},
        {"seed": -1},
        {"max_tokens": 1.5},
        {"stop": [""]},
        {"stop": 7},
        {"repetition_penalty": 0},
        {"presence_penalty": math.inf},
        {"logit_bias": {288: 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": [1]},
        {"allowed_tokens": []},
        {"allowed_tokens": [288]},
        {"log_probabilities": 33},
    ],
)
def test_a_wrong_setting_is_named(model, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}: expected"):
        model.generate("hello", **setting)


def test_a_q8_0_cache_gives_nearly_the_same_logits(path, device):
    models = (Model(path, device=device, kv_type=kind, precision="exact") for kind in ("f16", "q8_0"))
    wide, narrow = (model.logits(range(40)) for model in models)
    assert 0 < np.median(np.linalg.norm(narrow - wide, axis=1) / np.linalg.norm(wide, axis=1)) < 2e-2


def test_requests_that_do_not_fit_together_all_finish(path):
    prompts, settings = [letter * 100 for letter in "abcd"], {"temperature": 0, "max_tokens": 60}
    with pytest.warns(UserWarning, match="past the trained length"):
        tight, wide = (
            Model(path, device="cpu", context=256, sequences=4, cache_tokens=tokens, batch_invariant=True)
            for tokens in (256, 1024)
        )
    assert (tight.cache_tokens, wide.cache_tokens) == (256, 1024)
    assert tight.generate(prompts, **settings) == wide.generate(prompts, **settings)


def test_a_file_can_forbid_tokens(tmp_path):
    path = edited_model(tmp_path, **{"tokenizer.ggml.suppress_tokens": [*LETTERS[1:], 10**6]})
    model, options = Model(path, device="cpu"), {"allowed_tokens": LETTERS, "max_tokens": 4}
    assert model.generate("hello", **options) == "aaaa"
    assert model.generate("hello", logit_bias={LETTERS[1]: 1000}, **options) == "bbbb"
