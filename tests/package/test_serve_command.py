"""gatefuse-llm serve, and the benchmark that drives it."""

import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
from dataclasses import dataclass

import pytest
from servers import CHAT, command, serving, until
from sources import ROOT

from gatefuse._llm_command import main
from gatefuse.llm import Model
from gatefuse.serve._sizing import sequences_for


def test_sigterm_lets_a_running_request_finish_and_nothing_private_is_logged(served_file):
    environment, key = os.environ | {"GATEFUSE_API_KEY": "sesame other"}, {"x-api-key": "sesame"}
    body = {"messages": [{"role": "user", "content": "private"}], "max_tokens": 1500, "ignore_eos": True}
    with command(served_file, "--threads", "1", env=environment, stderr=subprocess.PIPE) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.ask("/v1/models").status == 401
        assert server.ask(CHAT, body | {"n": 0}, key).status == 400
        with contextlib.closing(server.send(CHAT, body, key)) as connection:
            until(lambda: server.metrics(headers=key)["prompt_tokens_total"])
            server.process.terminate()
            answer = json.load(connection.getresponse())
        printed = "".join(server.process.communicate(timeout=60))
    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("small", 1500)
    assert server.process.returncode == 0
    assert "16 requests at once" in printed
    assert not any(word in printed for word in ("private", "sesame", "Traceback"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "needs a key; give an --api-key, or set GATEFUSE_API_KEY"),
        (["--host", "::"], "needs a key"),
        (["--api-key", ""], "an API key must be"),
        (["--port", "70000"], "port: expected"),
        (["--queue", "-1"], "change --queue"),
        (["--sequences", "0"], "change --sequences"),
        (["--allow-origin", "localhost:3000/"], "is no origin"),
        ([], "in use"),
    ],
)
def test_bad_flags_are_refused_before_the_file_is_read(flags, message, capsys, monkeypatch):
    monkeypatch.setenv("GATEFUSE_API_KEY", " ")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "absent.gguf", "--port", str(taken.getsockname()[1]), *flags]) == 1
    assert message in capsys.readouterr().err


@dataclass
class Gpu:
    """Plans as the engine does. Beside the weights it has `room` for tokens, and a sequence costs `state`."""

    room: int
    state: int
    sequences: int | None = None
    cpu_experts: object = "auto"
    device: str = "auto"

    def plan(self, file):
        assert self.sequences is None or self.device == "cuda:0"
        left = self.room - (self.sequences or 1) * self.state
        if left < 8192 and self.cpu_experts != "auto":
            raise MemoryError
        return {
            "device": "cuda:0",
            "devices": 1,
            "host_memory": False,
            "context": min(max(left, 8192), 100_000),
            "cache_tokens": max(left, 8192),
        }


@pytest.mark.parametrize(
    ("room", "state", "expected"),
    [
        (10**6, 0, 256),
        (10**6, 3000, 128),
        (150_000, 1000, 32),
        (50_000, 0, 16),
        (50_000, 1000, None),
        (0, 0, None),
    ],
)
def test_a_gpu_runs_as_many_sequences_as_cost_no_context(room, state, expected):
    assert sequences_for(None, Gpu(room, state)) == expected


@pytest.mark.parametrize(
    ("arguments", "figure"),
    [
        ("throughput --streams 3 --prompt 20 --answer 200", "output_tokens_per_second"),
        ("stall --streams 2 --prompt 1500 --answer 20000", "longest_gap_ms"),
        ("schema --answer 100", "schema_tokens_per_second"),
    ],
)
def test_the_benchmark_runs(served_file, arguments, figure, capsys, monkeypatch):
    with serving(Model(served_file, device="cpu", threads=1)) as server:
        monkeypatch.setattr(
            sys, "argv", ["serving.py", *arguments.split(), "--ids", "256", "--url", server.url]
        )
        runpy.run_path(str(ROOT / "bench/serving.py"), run_name="__main__")
        until(server.is_idle)
    assert json.loads(capsys.readouterr().out)[figure] > 0
