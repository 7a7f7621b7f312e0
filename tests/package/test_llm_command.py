"""gatefuse-llm, as its users call it."""

import hashlib
import http.server
import io
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
from native_models import RECIPES
from test_llm_generation import never_ending
from whole_models import write_whole_model

from gatefuse._llm_command import main
from gatefuse.llm import Model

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
        ({}, ["--context", "3"], "it has 6 tokens, and the context holds 3"),
        ({"qwen3moe.context_length": 4}, [], "the context holds 4"),
        ({"qwen3moe.block_count": 3}, [], "blk.2.attn_norm.weight"),
        ({}, ["--top-p", "7"], "top_p: expected"),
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


def test_a_text_file_reads_as_its_author_meant(path, tmp_path, capsys):
    text, file = "hello, café\nand a second line 😀\n", tmp_path / "text.txt"
    outputs = set()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        for newline in ("\n", "\r\n"):
            file.write_text(text, encoding, newline=newline)
            assert main(["perplexity", path, str(file), "--device", "cpu"]) == 0
            outputs.add(capsys.readouterr().out)
    assert len(outputs) == 1
    file.write_text("hello, café.", "latin-1")
    assert main(["perplexity", path, str(file)]) == 1
    assert "text.txt: expected text in UTF-8 or UTF-16" in capsys.readouterr().err


def test_chat_says_when_it_drops_turns(path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a message\n" * 4 + "x" * 99 + "\nhello\n"))
    assert main(["chat", path, "--context", "48", *GREEDY]) == 0
    notes = capsys.readouterr().err
    assert notes.count("answer: 6 tokens") == 5
    assert "dropped" in notes
    assert "the context holds 48" in notes


def test_an_interrupt_stops_the_answer_and_not_the_chat(path):
    command = [*COMMAND, "chat", path, "--context", "100000", "--temperature", "0", "--device", "cpu"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A test runner in the background hands down an ignored SIGINT.
    with subprocess.Popen(
        command, **pipes, bufsize=0, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as chat:
        try:
            chat.stdin.write(b"hello\n")
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            notes = chat.communicate(b"x" * 100_001 + b"\n", timeout=60)[1].decode()
        finally:
            chat.kill()
    assert chat.returncode == 0
    assert notes.index("[stopped]") < notes.index("the context holds 100000")


def test_a_download_is_made_once_and_then_serves_offline(path, tmp_path):
    with open(path, "rb") as file:
        content = file.read()
    commit, downloads = "1" * 40, []
    listing = {
        "id": "owner/name",
        "sha": commit,
        "siblings": [{"rfilename": f"m-{q}.gguf"} for q in ("Q8_0", "Q4_K_M")],
    }

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = json.dumps(listing).encode() if self.path.startswith("/api/") else content
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.end_headers()
            return body

        def do_GET(self):
            downloads.extend([self.path] * self.path.endswith(".gguf"))
            self.wfile.write(self.do_HEAD())

    def answer(offline):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": str(int(offline)),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [*COMMAND, "run", "hf:owner/name:q8_0", "--prompt", "hello", *GREEDY]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.decode()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            answers = {answer(offline) for offline in (False, False, True)}
        finally:
            server.shutdown()
    assert answers == {Model(path, device="cpu").generate("hello", temperature=0, max_tokens=6) + "\n"}
    assert downloads == ["/owner/name/resolve/main/m-Q8_0.gguf"]
