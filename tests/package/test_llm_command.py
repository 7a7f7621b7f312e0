"""gatefuse-llm, as its users call it."""

import io
import json
import math
import os
import re
import signal
import subprocess
import sys

import pexpect
import pytest
from native_models import RECIPES
from test_llm_generation import edited_model, finished, never_ending
from whole_models import write_whole_model

from gatefuse._llm_command import main
from gatefuse.llm import Model
from gatefuse.llm._loading import Loading

COMMAND = [sys.executable, "-m", "gatefuse._llm_command"]
GREEDY = ["--temperature", "0", "--max-tokens", "6", "--device", "cpu"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    write_whole_model(path, RECIPES["qwen3moe"], never_ending)
    return str(path)


@pytest.mark.parametrize(
    ("flags", "options"), [(["--raw"], {"raw": True}), (["--system", "x"], {"system": "x"})]
)
def test_run_prints_the_answer_apart_from_the_speeds(path, capsys, flags, options):
    assert main(["run", path, "--prompt", "hello", *flags, *GREEDY]) == 0
    printed = capsys.readouterr()
    assert (
        printed.out
        == Model(path, device="cpu").generate("hello", temperature=0, max_tokens=6, **options) + "\n"
    )
    assert "of weights" in printed.err
    assert "answer: 6 tokens" in printed.err


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        ({"general.architecture": "mamba"}, [], "got 'mamba'"),
        ({"tokenizer.ggml.pre": "novel"}, [], "got 'novel'"),
        ({"qwen3moe.rope.scaling.type": "longrope"}, [], "longrope"),
        ({}, ["--context", "3"], "it has 6 tokens, and the context holds 3; shorten it, or raise --context"),
        ({"qwen3moe.context_length": 4}, [], "the context holds 4"),
        ({"qwen3moe.block_count": 3}, [], "blk.2.attn_q.weight"),
        ({}, ["--top-p", "7"], "top_p: expected a number from 0 to 1, got 7.0; change --top-p"),
        ({}, ["--stop", ""], "change --stop"),
        ({}, ["--logit-bias", "288=1"], "logit_bias: expected an integer from 0 to 287"),
        ({}, ["--messages", __file__], "--messages takes JSON"),
        ({}, ["--threads", "-1"], "change --threads"),
        ({}, ["--device", "abacus"], "abacus"),
    ],
)
def test_what_cannot_run_is_refused_before_the_work(tmp_path, capsys, edit, flags, message):
    path = tmp_path / "model.gguf"
    write_whole_model(
        path, RECIPES["qwen3moe"], lambda keys, tensors: (never_ending(keys, tensors), keys.update(edit))
    )
    assert main(["run", str(path), "--prompt", "hello", *flags]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def command(*arguments, piped=b"", **options):
    result = subprocess.run([*COMMAND, *arguments], input=piped, capture_output=True, timeout=120, **options)
    assert b"Traceback" not in result.stderr
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize(
    ("words", "piped", "prompt"),
    [
        (["hello 12"], b"", "hello 12"),
        (["--seed", "1", "hello", "12"], b"", "hello 12"),
        (["--prompt", "Summarize"], b"some notes\n", "some notes\n\nSummarize"),
        ([], b"some notes\n", "some notes\n"),
    ],
)
def test_the_prompt_comes_from_arguments_and_a_pipe(path, words, piped, prompt):
    reply = finished(Model(path, device="cpu").stream(prompt, temperature=0, max_tokens=6))
    status, answer, notes = command("run", path, *words, *GREEDY, piped=piped)
    assert (status, answer) == (0, reply.text + "\n")
    assert f"prompt: {reply.prompt_tokens} tokens" in notes


def test_standard_input_that_is_the_prompts_file_counts_once(path, tmp_path):
    (tmp_path / "prompt").write_text("hello")
    with open(tmp_path / "prompt") as file:
        notes = command("run", path, "--prompt-file", "/dev/stdin", *GREEDY, piped=None, stdin=file)[2]
    assert "prompt: 6 tokens" in notes


def test_closed_and_empty_input(path):
    closed = {"piped": None, "preexec_fn": lambda: os.close(0)}
    assert command("run", path, "hello", *GREEDY, **closed)[0] == 0
    for arguments in (["chat", path], ["run", path, "--prompt-file", "-"], ["perplexity", path, "-"]):
        status, _, notes = command(*arguments, **closed)
        assert (status, "standard input is closed" in notes) == (1, True)
    for flags in ([], ["--prompt-file", os.devnull]):
        assert "there is no prompt" in command("run", path, *flags)[2]


@pytest.mark.parametrize("subcommand", ["run", "chat", "perplexity"])
def test_every_command_reads_text_alike(path, capsys, monkeypatch, subcommand):
    flags = {"run": ["--prompt-file", "-", *GREEDY], "chat": GREEDY, "perplexity": ["-", "--device", "cpu"]}

    def outcome(data, *more):
        pipe_in(monkeypatch, data)
        status = main([subcommand, path, *flags[subcommand], *more])
        printed = capsys.readouterr()
        return status, printed.err if status else printed.out

    text = "Привет, café\nand 😀\n"
    clean = outcome(text.encode())
    assert clean[0] == 0
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert outcome(("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)) == clean
    assert outcome(text.encode("utf-16-be"), "--encoding", "utf-16be") == clean
    assert outcome("café x".encode("cp1252"), "--encoding", "cp1252") == outcome("café x".encode())
    assert outcome(b"a\x01 log", "--encoding", "utf-8")[0] == 0
    for data in ("Привет".encode("utf-16-le"), "café x".encode("cp1252"), text.encode("utf-32"), b"caf\xc3"):
        status, message = outcome(data)
        assert (status, "standard input: " in message, "--encoding" in message) == (1, True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["run", "--prompt-file", "/dev/zero"], "holds U+0000"),
        (["run", "--prompt-file", "-"], "a text of at most 8388608 bytes"),
        (["chat"], "lines of at most 8388608 bytes"),
    ],
)
def test_input_past_the_limit_is_refused(path, capsys, monkeypatch, flags, message):
    pipe_in(monkeypatch, b" " * 10_000_000)
    assert main([flags[0], path, *flags[1:]]) == 1
    assert message in capsys.readouterr().err


def test_a_template_cannot_drive_the_terminal(tmp_path, capsys):
    path = edited_model(tmp_path, **{"tokenizer.chat_template": "{{ raise_exception('\x1b[2J\x9b') }}"})
    assert main(["run", str(path), "hello"]) == 1
    assert "chat_template: \\x1b[2J\\x9b; --chat-template gives another" in capsys.readouterr().err
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    for template, tokens in ((tmp_path / "own.jinja", 1), ("mistral-v7-tekken", 14)):
        assert main(["run", str(path), "hello", "--chat-template", str(template), *GREEDY]) == 0
        assert f"prompt: {tokens} tokens" in capsys.readouterr().err


def test_run_tells_what_was_cut(tmp_path, capsys):
    path = str(edited_model(tmp_path, **{"tokenizer.chat_template": "{{ messages[0].content }}<think>"}))
    assert main(["run", path, "hello", "--context", "200", *GREEDY]) == 0
    notes = capsys.readouterr().err
    assert "past the trained length of 128" in notes
    assert "still thinking when it reached the most tokens; raise --max-tokens" in notes


@pytest.mark.parametrize(
    ("length", "most", "context"), [(10, 128, 32), (60, 128, 71), (60, 70, 65), (60, 64, 0)]
)
def test_run_asks_for_the_context_that_its_prompt_needs(path, capsys, monkeypatch, length, most, context):
    """As on a GPU that holds 32 tokens beside all weights, and `most` once experts have moved to the CPU."""
    arguments = Loading._arguments

    def with_little_memory(loading, file):
        if (loading.context or 0) > most:
            raise MemoryError("it is full")
        return arguments(Loading(**vars(loading) | {"context": loading.context or 32}), file)

    monkeypatch.setattr(Loading, "_arguments", with_little_memory)
    assert main(["run", path, "x" * length, *GREEDY]) == (0 if context else 1)
    assert re.search(
        rf"context\D*{context}\b" if context else "it is full .see --context", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--repetition-penalty 3", {"repetition_penalty": 3}),
        ("--presence-penalty 9", {"presence_penalty": 9}),
        ("--frequency-penalty 2", {"frequency_penalty": 2}),
        ("--logit-bias 64=-inf --logit-bias 65=9", {"logit_bias": {64: -math.inf, 65: 9}}),
        ("--stop a --stop b", {"stop": ["a", "b"]}),
    ],
)
def test_flags_are_settings(path, capsys, flags, settings):
    model, common = (
        Model(path, device="cpu"),
        {"temperature": 0, "max_tokens": 6, "allowed_tokens": [64, 65, 66]},
    )
    assert main(["run", path, "ab", "--allowed-tokens", "64,65,66", *flags.split(), *GREEDY]) == 0
    printed = capsys.readouterr()
    assert printed.out[:-1] == model.generate("ab", **common, **settings) != model.generate("ab", **common)
    assert ("ended by --stop" if "stop" in settings else "ended by --max-tokens") in printed.err


def test_run_prints_log_probabilities(path, capsys):
    model = Model(path, device="cpu", kv_type="q8_0")
    reply = finished(model.stream("hello", temperature=0, max_tokens=6, log_probabilities=2))
    assert main(["run", path, "hello", "--log-probabilities", "2", "--kv-type", "q8_0", *GREEDY]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    for line, token in zip(lines, reply.log_probabilities, strict=True):
        assert (line["id"], line["text"]) == (token.id, model.tokenizer.decode([token.id]))
        assert line["log_probability"] == pytest.approx(token.value, abs=1e-5)
        assert [other["id"] for other in line["likeliest"]] == list(token.likeliest)


def test_messages_and_template_options(path, tmp_path, capsys, monkeypatch):
    turns = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "c"}]
    (tmp_path / "turns.json").write_text(json.dumps(turns))
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ word * count if not quiet }}"
    (tmp_path / "own.jinja").write_text(template)
    flags = [
        "--messages",
        str(tmp_path / "turns.json"),
        "--chat-template",
        str(tmp_path / "own.jinja"),
        *GREEDY,
    ]
    for option in ("word=xy", "count=3", "quiet=False"):
        flags += ["--template-option", option]
    pipe_in(monkeypatch, b"d\n")
    for words, tokens in ((["chat", path], 10), (["run", path, "d"], 10), (["run", path], 9)):
        assert main([*words, *flags]) == 0
        assert f"prompt: {tokens} tokens" in capsys.readouterr().err


def test_chat_says_when_it_drops_turns_and_when_one_fails(path, capsys, monkeypatch):
    pipe_in(monkeypatch, b"a message\n" * 4 + b"x" * 99 + b"\nhello\n")
    assert main(["chat", path, "--context", "48", *GREEDY]) == 1
    notes = capsys.readouterr().err
    assert notes.count("answer: 6 tokens") == 5
    assert "dropped" in notes
    assert "the context holds 48" in notes


def test_a_note_waits_for_the_end_of_an_answer(path, monkeypatch):
    both = io.StringIO()
    monkeypatch.setattr(sys, "stdout", both)
    monkeypatch.setattr(sys, "stderr", both)
    pipe_in(monkeypatch, b"a message\n" * 2)
    assert main(["chat", path, "--context", "48", *GREEDY, "--max-tokens", "12"]) == 0
    assert re.search(
        r"\n\[the context is full, so the oldest turn was dropped.*\]\n\[prompt", both.getvalue()
    )


def test_a_typed_chat(path):
    def answered():
        chat.expect(r"prompt: (\d+) tokens")
        tokens = int(chat.match[1])
        chat.expect(">")
        return tokens

    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(
        COMMAND[0], [*COMMAND[1:], "chat", path, *GREEDY], env=environment, timeout=60
    ) as chat:
        chat.expect("/help lists.*>")
        chat.send("half a line")
        chat.expect("line")
        chat.sendintr()
        chat.expect(">")
        chat.send("ello\x01h\r")  # Ctrl-A goes to the start of the line
        assert answered() == 6
        chat.send("/clear\r")
        chat.expect("starts anew.*>")
        chat.send("\x1b[A\x1b[A\r")  # two lines up
        assert answered() == 1  # all else is the first prompt's
        chat.send("/help\r")
        chat.expect("forgets the conversation.*>")
        chat.send("/exit\r")
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0


def test_a_long_prompt_shows_progress_and_can_be_stopped(tmp_path):
    path = str(edited_model(tmp_path, **{"qwen3moe.context_length": 200_000}))
    (tmp_path / "long.txt").write_text("x" * 150_000)
    arguments = [*COMMAND[1:], "run", path, "--prompt-file", str(tmp_path / "long.txt"), *GREEDY]
    with pexpect.spawn(COMMAND[0], arguments, timeout=60, preexec_fn=hear_interrupts) as run:
        run.expect(r"reading: .*/150005")
        run.sendintr()
        run.expect(pexpect.EOF)
    assert run.exitstatus == 130


def hear_interrupts():
    """A test runner in the background hands down an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_an_interrupt_stops_the_answer_and_not_the_chat(path):
    command = [*COMMAND, "chat", path, "--context", "100000", "--temperature", "0", "--device", "cpu"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, bufsize=0, preexec_fn=hear_interrupts) as chat:
        try:
            chat.stdin.write(b"hello\n")
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            notes = chat.communicate(b"x" * 100_001 + b"\n", timeout=60)[1].decode()
        finally:
            chat.kill()
    assert chat.returncode == 1  # for the second turn
    assert notes.index("[stopped]") < notes.index("the context holds 100000")
