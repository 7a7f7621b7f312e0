"""Times a running server over HTTP: gatefuse-llm serve, llama-server, or another with OpenAI's API.

throughput  so many requests start together, each with a prompt of its own
stall       how long running streams wait for a token while one long prompt is read
schema      the speed of one stream with a JSON schema, and without

It needs aiohttp. Tokens are counted by the server's own report of usage, since one event may hold several.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}

Row = dict[str, Any]


@dataclass
class Stream:
    start: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)  # of the events with text
    has_begun: asyncio.Event = field(default_factory=asyncio.Event)
    tokens: int = 0

    def decoding_rate(self) -> float:
        return (self.tokens - 1) / (self.times[-1] - self.times[0])

    def longest_gap(self, after: float = 0) -> float:
        return max((end - start for start, end in pairwise(self.times) if end > after), default=0)


def prompt_of(length: int, ids: int) -> list[int]:
    """Its first ids are drawn anew, so that no cache holds it.

    In a generated model, neighbouring ids choose similar experts, as the tokens of a real text do.
    """
    start = random.randrange(ids)
    return (random.choices(range(ids), k=3) + [(start + index) % ids for index in range(length)])[:length]


class Client:
    def __init__(self, session: aiohttp.ClientSession, options: argparse.Namespace) -> None:
        self._session, self._url, self._model, self._ids = session, options.url, options.model, options.ids

    async def read(self, stream: Stream, path: str, **fields: Any) -> Stream:
        body = {"model": self._model, "stream": True, "stream_options": {"include_usage": True}}
        async with self._session.post(self._url + path, json=body | SAMPLING | fields) as response:
            if response.status != 200:
                raise SystemExit(f"the server answered {response.status}: {await response.text()!r}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise SystemExit(f"a stream failed: {chunk['error']!r}")
                for choice in chunk["choices"]:
                    delta = choice.get("delta", {})
                    if choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
                        stream.times.append(time.perf_counter())
                        stream.has_begun.set()
                stream.tokens = (chunk.get("usage") or {}).get("completion_tokens", stream.tokens)
        return stream

    async def complete(self, stream: Stream, prompt: int, answer: int) -> Stream:
        await self.read(
            stream, "/v1/completions", prompt=prompt_of(prompt, self._ids), max_tokens=answer, ignore_eos=True
        )
        if stream.tokens != answer:
            raise SystemExit(f"an answer has {stream.tokens} tokens, and not {answer}")
        return stream


async def throughput(client: Client, options: argparse.Namespace) -> AsyncIterator[Row]:
    async def one_after_another() -> list[Stream]:
        return [
            await client.complete(Stream(), options.prompt, options.answer) for _ in range(options.rounds)
        ]

    for count in options.streams:
        await asyncio.gather(*(client.complete(Stream(), 4, 4) for _ in range(count)))
        start = time.perf_counter()
        users = await asyncio.gather(*(one_after_another() for _ in range(count)))
        seconds, streams = time.perf_counter() - start, [stream for user in users for stream in user]
        yield {
            "streams": count,
            "prompt": options.prompt,
            "answer": options.answer,
            "output_tokens_per_second": sum(stream.tokens for stream in streams) / seconds,
            "stream_tokens_per_second": statistics.median(stream.decoding_rate() for stream in streams),
            "first_token_ms": 1e3 * statistics.median(stream.times[0] - stream.start for stream in streams),
            "longest_gap_ms": 1e3 * max(stream.longest_gap() for stream in streams),
        }


async def stall(client: Client, options: argparse.Namespace) -> AsyncIterator[Row]:
    for count in options.streams:
        streams = [Stream() for _ in range(count)]
        running = [asyncio.create_task(client.complete(stream, 16, options.answer)) for stream in streams]
        for stream in streams:
            await stream.has_begun.wait()
        long = await client.complete(Stream(), options.prompt, 1)
        end = time.perf_counter()
        for stream, task in zip(streams, running, strict=True):
            while stream.times[-1] < end and not task.done():  # the gap that is open counts too
                await asyncio.sleep(0.01)
        if any(stream.times[-1] < end for stream in streams):
            raise SystemExit("a stream ended before the long prompt did; raise --answer")
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        yield {
            "streams": count,
            "prompt": options.prompt,
            "first_token_ms": 1e3 * (end - long.start),
            "longest_gap_ms": 1e3 * max(stream.longest_gap(after=long.start) for stream in streams),
        }


async def schema(client: Client, options: argparse.Namespace) -> AsyncIterator[Row]:
    question = [{"role": "user", "content": "List a hundred made-up people in JSON, each with a long story."}]
    constrained = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
    }

    async def rate(**more: Any) -> float:
        path, tokens = "/v1/chat/completions", options.answer
        return (
            await client.read(Stream(), path, messages=question, max_tokens=tokens, **more)
        ).decoding_rate()

    # The first pair warms up.
    pairs = [(await rate(ignore_eos=True), await rate(**constrained)) for _ in range(options.rounds + 1)][1:]
    free, bound = map(statistics.median, zip(*pairs, strict=True))
    yield {
        "answer": options.answer,
        "free_tokens_per_second": free,
        "schema_tokens_per_second": bound,
        "cost_percent": 100 * (1 - bound / free),
    }


TESTS = {"throughput": throughput, "stall": stall, "schema": schema}


async def run(options: argparse.Namespace) -> None:
    keys = os.environ.get("GATEFUSE_API_KEY", "").split()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(),
        headers={"authorization": f"Bearer {keys[0]}"} if keys else {},
    ) as session:
        async for row in TESTS[options.test](Client(session, options), options):
            rounded = {name: round(value, 1) for name, value in row.items()}
            print(json.dumps({"test": options.test, **rounded}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("test", choices=TESTS)
    add("--url", default="http://127.0.0.1:8080")
    add("--model", default="model", help="for a server that minds the name")
    add("--streams", metavar="N,...", type=lambda text: list(map(int, text.split(","))), default=[8])
    add("--prompt", metavar="N", type=int, default=1000, help="its tokens (default: 1000)")
    add("--answer", metavar="N", type=int, default=1000, help="its tokens (default: 1000)")
    add("--ids", metavar="N", type=int, default=4096, help="prompts take the ids below it (default: 4096)")
    add("--rounds", metavar="N", type=int, default=1, help="the requests of each stream (default: 1)")
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
