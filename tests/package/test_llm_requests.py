"""Many replies at once, from threads and from asyncio, and how their work ends."""

import asyncio
import gc
import multiprocessing
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from native_models import RECIPES
from test_llm_generation import GREEDY, edited_model, never_ending
from whole_models import write_whole_model

from gatefuse.llm import Chat, Model

PROMPTS = ["hello", "a much longer prompt than the first", "12", "é", "hello hello", "the last"]
DRAWN = {"seed": 5, "temperature": 1.5, "max_tokens": 20}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """No answer reaches the end of this context within a test."""
    return edited_model(tmp_path_factory.mktemp("models"), **{"qwen3moe.context_length": 262_144})


@pytest.fixture
def model(path):
    return Model(path, device="cpu", batch_invariant=True)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_idle(model):
    counts = model.statistics()
    return counts["running"] == counts["waiting"] == counts["used_pages"] == 0


def pumps():
    return sum(thread.name == "gatefuse-pump" for thread in threading.enumerate())


def printed_by(program, *arguments):
    command = [sys.executable, "-c", f"import sys\nfrom gatefuse.llm import Model\n{program}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_streams_run_side_by_side_in_any_threads(path):
    model = Model(path, device="cpu", context=128, sequences=4, batch_invariant=True)
    alone = [model.generate(prompt, **DRAWN) for prompt in PROMPTS]
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        assert list(threads.map(lambda prompt: model.stream(prompt, **DRAWN).wait().text, PROMPTS)) == alone
    replies = [model.stream(prompt, **DRAWN) for prompt in PROMPTS]
    while any([next(reply, None) for reply in replies]):  # noqa: C419 - each takes its turn
        pass
    assert [reply.text for reply in replies] == alone


def test_tasks_share_one_thread_that_then_ends(model):
    alone, counts = model.generate(PROMPTS, **DRAWN), set()

    async def streamed(prompt):
        text = ""
        async for piece in model.stream(prompt, **DRAWN):
            text += "" if piece.thinking else piece.text
            counts.add(pumps())
        return text

    async def main():
        awaited = await asyncio.gather(*(model.stream(prompt, **DRAWN) for prompt in PROMPTS))
        assert [reply.text for reply in awaited] == alone
        assert await asyncio.gather(*map(streamed, PROMPTS)) == alone
        assert (await Chat(model).send("hello", **DRAWN)).text == alone[0]

    eventually(lambda: pumps() == 0)
    for _ in range(2):
        asyncio.run(main())
        eventually(lambda: pumps() == 0)
    assert max(counts) == 1


def test_a_reply_that_is_not_read_pauses_and_holds_up_no_other(path):
    model = Model(path, device="cpu", sequences=1, batch_invariant=True)
    unread = model.stream("hello", temperature=0, max_tokens=200)
    eventually(lambda: model.statistics()["generated_tokens"] >= 64)
    assert model.stream("12", **GREEDY).wait().ending == "max_tokens"
    assert model.statistics()["generated_tokens"] < 80
    assert unread.wait().ids == model.stream("hello", temperature=0, max_tokens=200).wait().ids


def test_closing_or_dropping_a_reply_ends_its_work(model):
    with model.stream("hello") as reply:
        next(reply)
    assert (reply.ending, list(reply)) == ("cancelled", [])
    eventually(lambda: is_idle(model))
    next(model.stream("hello"))
    eventually(lambda: is_idle(model))

    reply = model.stream("x" * 100_000)
    threading.Timer(0.1, reply.close).start()
    assert (reply.wait().ending, reply.ids) == ("cancelled", [])
    eventually(lambda: is_idle(model))


def test_cancelling_a_task_ends_its_work(model):
    async def main():
        reply = model.stream("hello")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(reply, 0.1)
        assert reply.ending == "cancelled"
        reply = model.stream("x" * 100_000)
        asyncio.get_running_loop().call_later(0.1, reply.close)
        assert (await reply).ending == "cancelled"

    asyncio.run(main())
    eventually(lambda: is_idle(model))


def test_a_model_is_freed_at_once_after_a_break_in_a_task(path):
    async def main():
        model = Model(path, device="cpu")
        finished, engine, native = (
            await model.stream("12", **GREEDY),
            weakref.ref(model._loaded),
            model._loaded.native,
        )
        async for _ in model.stream("hello"):
            break
        del model
        assert (engine(), len(finished.ids)) == (None, 6)
        with pytest.raises(RuntimeError, match="closed"):
            native.statistics()

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()


def test_a_request_that_meets_nan_fails_alone(tmp_path):
    def edit(keys, tensors):
        never_ending(keys, tensors)
        tensors["token_embd.weight"][0][261, :2] = np.array([np.nan], np.float16).view(np.uint8)  # its scale

    write_whole_model(tmp_path / "model.gguf", RECIPES["qwen3moe"], edit)
    model = Model(tmp_path / "model.gguf", device="cpu", batch_invariant=True)
    settings = {"raw": True, "temperature": 0, "max_tokens": 20, "logit_bias": {261: -np.inf}}
    expected = model.generate("hello", **settings)
    good, bad = model.stream("hello", **settings), model.stream([259, 261], **settings)
    with pytest.raises(ValueError, match="not finite"):
        bad.wait()
    assert (bad.ending, good.wait().text) == ("failed", expected)
    with pytest.raises(ValueError, match="not finite"):
        model.generate([[259, 261], "hello"], **settings)
    eventually(lambda: is_idle(model))


def test_a_model_on_the_cpu_serves_after_a_fork(model):
    expected, begun = model.generate("hello", **GREEDY), model.stream("12")

    def child():
        with pytest.raises(RuntimeError, match="began before a fork"):
            begun.wait()
        assert model.generate("hello", **GREEDY) == expected

        async def answer():
            return (await model.stream("hello", **GREEDY)).text

        assert asyncio.run(answer()) == expected

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert next(begun).text


def test_a_model_on_a_gpu_refuses_after_a_fork(path, gpu):
    model = Model(path, device=gpu, context=64)

    def child():
        with pytest.raises(RuntimeError, match="a model on a GPU cannot be used after a fork"):
            model.generate("hello", **GREEDY)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_interpreter_ends_cleanly_while_replies_run(path, device):
    program = """import asyncio, threading
model = Model(sys.argv[1], device=sys.argv[2], context=100_000)
replies = [model.stream("hello") for _ in range(3)]
async def read(): await replies[1]
threading.Thread(target=replies[0].wait, daemon=True).start()
threading.Thread(target=asyncio.run, args=[read()], daemon=True).start()
while not (replies[0].ids and replies[1].ids): threading.Event().wait(0.01)
print("ending")"""
    assert printed_by(program, path, device) == "ending\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_follows_the_tokens_held(path):
    program = """import re
def held(): return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before = held()
model = Model(sys.argv[1], device="cpu")
replies = model.replies([f"{number} is a short prompt" for number in range(16)], max_tokens=8)
print(model.context, model.sequences, sum(len(reply.ids) for reply in replies), held() - before)"""
    *sizes, megabytes = map(int, printed_by(program, path).split())
    assert sizes == [262_144, 16, 16 * 8]
    assert megabytes < 32  # the whole cache has 512


def test_a_hybrid_model_resumes_where_a_conversation_differs(tmp_path):
    write_whole_model(tmp_path / "model.gguf", RECIPES["qwen35moe"], never_ending)

    def load():
        return Model(tmp_path / "model.gguf", device="cpu", cache_tokens=1024, batch_invariant=True)

    def said(*texts):
        roles = ("system", "user", "assistant", "user")
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]

    model, system, question = load(), "a long system message " * 2, "and a long first question"
    first = model.stream(said(system, question), **GREEDY).wait()
    assert first.cached_tokens == 0
    next_turn = said(system, question, "the answer", "more"), said(system, question)
    other_conversation = said(system, "hello"), said(system)
    for messages, shared in (next_turn, other_conversation):
        warm, cold = (one.stream(messages, **DRAWN).wait() for one in (model, load()))
        assert warm.cached_tokens >= len(model.tokenizer.encode_chat(shared, opens_answer=False))
        assert (warm.ids, warm.cached_tokens + warm.prompt_tokens) == (cold.ids, cold.prompt_tokens)
