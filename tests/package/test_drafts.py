"""Drafts through Python, the command and the server. The model is its own draft model, so rounds are full."""

import json
import subprocess
import sys

import pytest
from servers import CHAT, HELLO, serving, write_model

from gatefuse.llm import Model

LOADING = {"device": "cpu", "threads": 1, "batch_invariant": True, "context": 512}
DRAWN = {"seed": 3, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
LETTERS = DRAWN | {"logit_bias": dict.fromkeys(range(64, 90), 30)}
SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "minLength": 12, "maxLength": 12}},
    "required": ["word"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["qwen3moe", "qwen35"])
def path(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("drafts") / "small.gguf", request.param)


@pytest.fixture(scope="module")
def plain(path):
    return Model(path, draft="none", **LOADING)


@pytest.fixture(scope="module")
def drafting(path):
    return Model(path, draft=path, draft_tokens=7, **LOADING)


def test_a_reply_tells_its_tokens_per_round(plain, drafting):
    settings = LETTERS | {"max_tokens": 34, "log_probabilities": 2}
    expected, reply = (model.stream("hello", **settings).wait() for model in (plain, drafting))
    assert (reply.text, reply.log_probabilities) == (expected.text, expected.log_probabilities)
    assert (expected.drafts, expected.drafts.tokens_per_round) == ((34, 0, 0), 1)
    assert reply.drafts.tokens_per_round == 34 / reply.drafts.rounds > 4
    assert drafting.statistics()["accepted_tokens"] >= reply.drafts.accepted_tokens
    assert (plain.drafters, drafting.drafters[:12]) == ("none", "the model in")


def test_a_stop_string_within_a_draft_comes_before_max_tokens(plain, drafting):
    text = plain.generate("hello", max_tokens=10, **LETTERS)
    settings = LETTERS | {"stop": text[4:7], "max_tokens": 8}
    expected = plain.stream("hello", **settings).wait()
    reply = drafting.stream("hello", **settings).wait()
    assert reply.drafts.accepted_tokens == 5  # one round goes from the third token to the last
    assert (reply.text, reply.ids, reply.ending) == (text[:4], expected.ids, "stop")
    with serving(drafting) as server:
        answer = server.ask(CHAT, {"messages": HELLO} | settings).json
        alone = plain.stream(HELLO, **settings).wait()
        assert (answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]) == (
            alone.text,
            "stop",
        )
        assert answer["usage"]["completion_tokens"] == len(alone.ids)
        assert answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 5
        assert server.metrics()["accepted_tokens_total"] == drafting.statistics()["accepted_tokens"]


def test_a_schema_binds_from_the_token_after_thinking_that_ends_within_a_draft(plain, drafting):
    [end] = plain.tokenizer.encode("</think>", add_bos=False)
    settings = LETTERS | {
        "json_schema": SCHEMA,
        "template_options": {"opens_thinking": True},
        "max_tokens": 80,
    }
    settings["logit_bias"] = LETTERS["logit_bias"] | {end: 32}
    within = 0
    for seed in range(12):
        expected, reply = (
            model.stream("hello", **settings | {"seed": seed}).wait() for model in (plain, drafting)
        )
        assert (reply.ids, reply.thinking) == (expected.ids, expected.thinking)
        assert len(json.loads(reply.text)["word"]) == 12
        # The first round has the third token to the tenth, and is right until the schema binds.
        within += 2 <= reply.ids.index(end) < 8 and reply.drafts.accepted_tokens > 0
    assert within


def test_the_command_reports_drafts_and_refuses_a_bad_drafter(path):
    def run(*flags):
        command = [sys.executable, "-m", "gatefuse._llm_command", "run", path, "hello", "--device", "cpu"]
        command += ["--threads", "1", "--temperature", "0", "--max-tokens", "20", "--allowed-tokens", "70"]
        return subprocess.run([*command, *flags], stdin=subprocess.DEVNULL, capture_output=True, text=True)

    looked_up, alone, refused = run(), run("--draft", "none"), run("--draft", "head")
    assert looked_up.stdout == alone.stdout
    assert "tokens a round" in looked_up.stderr and "round" not in alone.stderr
    assert refused.returncode == 1 and "has no MTP head" in refused.stderr


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"draft": None}, ValueError, "draft: expected one of auto"),
        ({"draft": "lokup"}, OSError, "draft: expected auto, none"),
        ({"draft": "a\0b"}, ValueError, "null byte"),
        ({"draft_tokens": 16}, ValueError, "draft_tokens"),
    ],
)
def test_bad_options_are_refused(served_file, options, error, cause):
    with pytest.raises(error, match=cause):
        Model(served_file, device="cpu", **options)
