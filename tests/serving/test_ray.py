"""examples/ray_replicas.py with two replicas, one of which is killed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
from servers import Server
from sources import ROOT


@contextlib.contextmanager
def cluster(folder, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Without this file Ray asks the clouds' metadata services where it runs, even with its usage reports off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(folder),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it on the loopback interface
        "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}',
        "GATEFUSE_API_KEY": "sesame",
    }
    example = [sys.executable, ROOT / "examples/ray_replicas.py", path, "--device", "cpu", "--sequences", "2"]
    with psutil.Popen([*example, "--port", str(port)], env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            yield Server(f"http://127.0.0.1:{port}", process=process)
        finally:
            for own in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    own.kill()


def eventually(condition):
    for _ in range(400):
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.5)
    raise AssertionError("it never happened")


def test_a_conversation_stays_on_its_replica_and_outlives_it(tmp_path, served_file):
    sessions = [f"session {number}" for number in range(24)]

    def headers(session):
        return {"x-session-id": session, "x-api-key": "sesame"}

    def turn(session):
        """The answer, and whether its prompt was cached."""
        *chunks, last = server.openai("sesame").chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": f"{session}, " * 20}],
            temperature=0,
            max_tokens=1,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers=headers(session),
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, last.usage.prompt_tokens_details.cached_tokens > 100

    def tokens_read_by_replica(session):
        return server.metrics(headers=headers(session))["prompt_tokens_total"]

    with cluster(tmp_path, served_file) as server:
        eventually(lambda: server.ask("/health").status == 200)
        turn("a first one, by which the replicas differ")
        eventually(lambda: len(set(map(tokens_read_by_replica, sessions))) == 2)
        assert server.ask("/v1/models").status == 401
        texts, cached = zip(*map(turn, sessions), strict=True)
        assert not any(cached)
        assert list(map(turn, sessions)) == [(text, True) for text in texts]

        replicas = [
            one
            for one in server.process.children(recursive=True)
            if "ServeReplica" in " ".join(one.cmdline())
        ]
        assert len(replicas) == 2
        replicas[0].send_signal(signal.SIGKILL)
        eventually(lambda: all(server.ask("/health", headers=headers(one)).status == 200 for one in sessions))
        again, cached = zip(*map(turn, sessions), strict=True)
        assert again == texts
        assert set(cached) == {False, True}  # only the dead one's conversations are computed again
