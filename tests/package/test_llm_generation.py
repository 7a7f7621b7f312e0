"""Generation for one prompt or many, and conversations."""

import gc
import warnings
import weakref

import numpy as np
import pytest
from native_models import RECIPES
from whole_models import with_vocabulary, write_whole_model

from gatefuse.llm import Chat, Model, _template, perplexity

GREEDY = {"temperature": 0, "max_tokens": 6}
# Like those of thinking models, it rewrites the opening of every answer but the last.
TEMPLATE = """{% for message in messages %}{{ bos_token + message.content + eos_token }}{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}12{% endif %}"""


def never_ending(keys, tensors):
    with_vocabulary(keys, tensors)
    keys["tokenizer.chat_template"] = TEMPLATE
    tensors["output.weight"][0][262:265] = 0  # the control tokens' logits


@pytest.fixture(scope="module", params=["qwen3moe", "qwen35moe"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    write_whole_model(path, RECIPES[request.param], never_ending)
    return path


def edited_model(folder, **more):
    def edit(keys, tensors):
        never_ending(keys, tensors)
        keys.update(more)

    write_whole_model(folder / "model.gguf", RECIPES["qwen3moe"], edit)
    return folder / "model.gguf"


def finished(reply):
    list(reply)
    return reply


def test_a_prompt_does_not_depend_on_its_neighbours(path, device):
    prompts = ["hello", "a much longer prompt than the first", "12", "é", "hello hello"]
    model = Model(path, device=device, sequences=3, batch_invariant=True)
    for settings in (GREEDY, {"seed": 5, "max_tokens": 6, "temperature": 1.5}):
        alone = [model.generate(prompt, **settings) for prompt in prompts]
        assert len(set(alone)) > 1
        assert model.generate(prompts, **settings) == alone


def test_seeds_and_endings(path):
    model = Model(path, device="cpu", context=16)
    draws = [finished(model.stream("hello", seed=seed, max_tokens=8, top_k=0)) for seed in (1, 1, 2)]
    assert draws[0].ids == draws[1].ids != draws[2].ids
    assert (len(draws[0].ids), draws[0].ending) == (8, "max_tokens")
    full = finished(model.stream("hello", raw=True, temperature=0))
    assert (len(full.ids), full.ending) == (16, "context")
    assert model.generate("hello", max_tokens=0) == ""


def test_generation_stops_on_an_end_token(path, tmp_path):
    ids = finished(Model(path, device="cpu").stream("hello", raw=True, **GREEDY)).ids
    recipe = RECIPES[Model(path, device="cpu").architecture]

    def edit(keys, tensors):
        never_ending(keys, tensors)
        keys["tokenizer.ggml.eot_token_id"] = ids[3]

    write_whole_model(tmp_path / "model.gguf", recipe, edit)
    reply = finished(Model(tmp_path / "model.gguf", device="cpu").stream("hello", raw=True, **GREEDY))
    assert (reply.ids, reply.ending) == (ids[: ids.index(ids[3])], "end_token")


def test_a_chat_computes_only_what_is_new(path, device):
    model = Model(path, device=device, batch_invariant=True)
    chat = Chat(model, system="a system message")
    first = finished(chat.send("the first message", **GREEDY))
    interrupted = chat.send("hello", **GREEDY)
    next(iter(interrupted))
    last = finished(chat.send("12", **GREEDY))
    assert [message["content"] for message in chat.messages[2::2]] == [
        first.text,
        interrupted.text,
        last.text,
    ]
    whole = model.tokenizer.encode_chat(chat.messages[:-1])
    assert last.prompt_tokens <= len(whole) - first.prompt_tokens
    with pytest.raises(RuntimeError, match="other work"):
        list(interrupted)

    fresh = Chat(Model(path, device=device, batch_invariant=True))
    fresh.messages = chat.messages[:-2]
    again = finished(fresh.send("12", **GREEDY))
    assert (again.ids, again.prompt_tokens) == (last.ids, len(whole))


def test_a_full_chat_drops_its_oldest_turns(path):
    drops = []
    chat = Chat(Model(path, device="cpu", context=64), system="hello", on_drop=drops.append)
    for turn in range(6):
        assert len(finished(chat.send(f"turn {turn}", **GREEDY)).ids) == 6
    assert chat.messages[0] == {"role": "system", "content": "hello"}
    assert [message["content"] for message in chat.messages[1::2]] == [
        f"turn {n}" for n in range(sum(drops), 6)
    ]
    assert 0 < sum(drops) < 6

    before = list(chat.messages)
    with pytest.raises(ValueError, match="the context holds 64"):
        chat.send("x" * 64)
    assert chat.messages == before
    assert finished(chat.send("go on", temperature=0)).ending == "context"
    assert len(chat.messages) == 3


def test_a_turn_is_dropped_with_all_its_messages(path):
    chat = Chat(Model(path, device="cpu", context=64))
    turn = [{"role": role, "content": "some text"} for role in ("user", "assistant", "tool", "assistant")]
    chat.messages += [*turn, *turn[:2]]
    finished(chat.send("hello", **GREEDY))
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 2


def test_dropping_turns_takes_work_in_proportion(path, monkeypatch):
    model, rendered, ask = Model(path, device="cpu", context=64), [], _template._worker.ask
    monkeypatch.setattr(
        _template._worker,
        "ask",
        lambda asked: (rendered.append(len(asked["names"]["messages"])), ask(asked))[1],
    )
    drops = []
    chat = Chat(model, on_drop=drops.append)
    chat.messages += [{"role": role, "content": "12"} for _ in range(1000) for role in ("user", "assistant")]
    assert len(finished(chat.send("hello", **GREEDY)).ids) == 6
    assert drops == [995]  # five turns of eight tokens, and six for the question, fit three quarters
    assert sum(rendered) < 2 * 2000


def test_the_file_gives_the_defaults_and_the_caller_wins(tmp_path):
    model = Model(edited_model(tmp_path, **{"general.sampling.top_k": 1, "general.sampling.temp": 5.0}))
    greedy = model.generate("hello", **GREEDY)
    assert {model.generate("hello", max_tokens=6, seed=seed) for seed in range(3)} == {greedy}
    assert finished(Chat(model).send("hello", max_tokens=6)).text == greedy
    assert model.generate("hello", max_tokens=6, seed=0, top_k=0) != greedy
    with pytest.warns(UserWarning, match="general.sampling.mirostat, which gatefuse does not apply"):
        Model(edited_model(tmp_path, **{"general.sampling.mirostat": 2}))
    with pytest.raises(ValueError, match=r"general\.sampling\.top_p: expected a number"):
        Model(edited_model(tmp_path, **{"general.sampling.top_p": "high"}))


def test_a_chat_goes_on_after_a_turn_without_an_answer(path):
    strict = "{% for m in messages %}{{ m.content or raise_exception('empty') }}{% endfor %}"
    for template, kept in ((None, 4), (strict, 2)):
        chat = Chat(Model(path, device="cpu", chat_template=template))
        chat.send("never read")
        assert len(finished(chat.send("hello", **GREEDY)).ids) == 6
        assert len(chat.messages) == kept


def test_numpy_numbers_are_settings(path):
    model = Model(path, device="cpu", context=np.int64(32), sequences=np.int32(2))
    settings = {"max_tokens": np.int64(4), "temperature": np.float32(1.5), "seed": np.uint64(3)}
    assert model.generate("hello", **settings) == model.generate(
        "hello", max_tokens=4, temperature=1.5, seed=3
    )


def test_the_caller_is_told_of_what_was_cut(path, tmp_path):
    model = Model(path, device="cpu", context=16)
    with pytest.warns(
        UserWarning, match="1 of 1, with 6 tokens: .*context is full; a larger `context=`"
    ) as told:
        model.generate("hello")
    assert told[0].filename == __file__
    with pytest.warns(UserWarning, match="window is cut from 20 to the context's 16"):
        perplexity(model, "x" * 40, window=20)
    with pytest.warns(UserWarning, match="129 tokens is past the trained length of 128"):
        Model(path, device="cpu", context=129)
    thinker = Model(edited_model(tmp_path, **{"tokenizer.chat_template": "{{ messages[0].content }}<think>"}))
    with pytest.warns(UserWarning, match="still thinking.*`max_tokens=`"):
        assert thinker.generate("hello", **GREEDY) == ""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.generate("hello", **GREEDY)


def test_the_default_context_is_the_trained_length(path):
    model = Model(path, device="cpu")
    assert (model.context, "128" in model.placement) == (128, True)
    with pytest.raises(ValueError, match="134 tokens, and the context holds 128; shorten it, since"):
        model.generate("x" * 129)
    with pytest.raises(ValueError, match="holds 32; shorten it, or raise `context=` up to the trained 128"):
        Model(path, device="cpu", context=32).generate("x" * 60)


def test_a_prompt_far_past_the_context_is_not_tokenized_whole(path):
    with pytest.raises(ValueError, match="more than 4224 tokens, and the context holds 128"):
        Model(path, device="cpu").stream("some words " * 700_000)


@pytest.mark.parametrize("begin", [Model.stream, lambda model, text: Chat(model).send(text)])
def test_a_model_is_freed_at_once_after_a_break(path, begin):
    model = Model(path, device="cpu")
    parts = weakref.ref(model), weakref.ref(model._loaded)
    gc.disable()
    try:
        for _ in begin(model, "hello"):
            break
        del model
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "option",
    [
        {"context": 0},
        {"sequences": 0},
        {"cpu_experts": "some"},
        {"precision": "best"},
        {"threads": -1},
        {"kv_type": "q4_0"},
        {"cache_tokens": 0},
    ],
)
def test_a_wrong_option_is_named(path, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}: expected"):
        Model(path, **option)
