"""Ten minutes of mixed load, in which a third of the clients leave early."""

import contextlib
import os
import random
import statistics
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from servers import CHAT, command, until

SECONDS = float(os.environ.get("GATEFUSE_SOAK_SECONDS", 600))
CLIENTS, BURST = 3, 4
SIDE = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}}
LAST_EVENTS = {
    "/v1/responses": ("response.completed", "response.incomplete"),
    "/v1/messages": ("message_stop",),
}


def some_request(chance):
    text = chance.choice("abc") * chance.randrange(1, 200) + str(chance.random()) * chance.randrange(8)
    messages, tokens = [{"role": "user", "content": text}], chance.randrange(1, 60)
    chat = {"messages": messages, "max_tokens": tokens}
    path, body = chance.choice(
        [
            (CHAT, chat | {"n": 3, "stop": ["a", "he"]}),
            (CHAT, chat | {"logprobs": True, "top_logprobs": 5}),
            (CHAT, chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": SIDE}}}),
            ("/v1/completions", {"prompt": [text, text[::-1]], "max_tokens": tokens}),
            ("/v1/responses", {"input": text, "max_output_tokens": tokens}),
            (
                "/v1/messages",
                chat | {"tools": [{"name": "turn", "input_schema": SIDE}], "tool_choice": {"type": "any"}},
            ),
        ]
    )
    return path, body | {"stream": chance.random() < 0.7}


def client(server, seed, end):
    chance, counts = random.Random(seed), Counter()
    while time.monotonic() < end:
        with contextlib.ExitStack() as opened:
            requests = [some_request(chance) for _ in range(chance.randint(1, BURST))]
            connections = [opened.enter_context(contextlib.closing(server.send(*one))) for one in requests]
            for (path, body), connection in zip(requests, connections, strict=True):
                if chance.random() < 1 / 3:
                    time.sleep(chance.expovariate(200))
                    connection.close()
                    counts["left"] += 1
                    continue
                response = connection.getresponse()
                text = response.read().decode()
                assert response.status == 200, text
                if body["stream"]:
                    last = text.split("\n\n")[-2].split()[1]
                    assert last in LAST_EVENTS.get(path, ("[DONE]",)), text
                counts["answered"] += 1
        time.sleep(chance.expovariate(0.6))
    return counts


def test_nothing_fails_and_nothing_leaks(served_file, tmp_path):
    sizes = ["--context", "1536", "--cache-tokens", "1536", "--sequences", "4", "--threads", "1"]
    with (
        (tmp_path / "log").open("w") as log,
        command(served_file, *sizes, stderr=log, stdin=subprocess.DEVNULL) as server,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        files, memory = server.metrics()["process_open_fds"], []
        clients = [
            threads.submit(client, server, seed, time.monotonic() + SECONDS) for seed in range(CLIENTS)
        ]
        for _ in range(100):
            time.sleep(SECONDS / 100)
            memory.append(server.metrics()["process_resident_memory_bytes"] / 2**20)
        counts = sum((one.result() for one in clients), Counter())
        until(server.is_idle)
        metrics = server.metrics()
    early, late = statistics.median(memory[30:40]), statistics.median(memory[90:])
    print(f"{dict(counts)}, {metrics['preemptions_total']:.0f} preemptions, {early:.1f} to {late:.1f} MiB")
    assert {name for name in metrics if name.startswith("requests_total")} == {
        "requests_total200",
        "requests_total499",
    }
    assert metrics["process_open_fds"] <= files + 1
    assert late - early < 4
    assert all(line.startswith("[") for line in (tmp_path / "log").read_text().splitlines())
