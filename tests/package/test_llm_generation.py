"""Generation for one prompt or many, and conversations."""

import pytest
from native_models import RECIPES
from whole_models import with_vocabulary, write_whole_model

from gatefuse.llm import Chat, Model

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


@pytest.mark.parametrize(
    "option",
    [{"context": 0}, {"sequences": 0}, {"cpu_experts": "some"}, {"precision": "best"}, {"threads": -1}],
)
def test_a_wrong_option_is_named(path, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}: expected"):
        Model(path, **option)


@pytest.mark.parametrize(
    "setting", [{"temperature": float("nan")}, {"top_p": 2}, {"top_k": -1}, {"seed": -1}, {"max_tokens": 1.5}]
)
def test_a_wrong_setting_is_named(path, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}: expected"):
        Model(path, device="cpu").generate("hello", **setting)
