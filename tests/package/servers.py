"""Servers on the loopback interface, on a small model or on an engine that says what it is told to."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from gatefuse.llm import Model
from gatefuse.serve import _listening, application

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
# Like those of thinking models, it drops the thinking of earlier turns.
TEMPLATE = """{% for message in messages %}{{ bos_token + message.role + ':' + message.content + eos_token }}
{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant:
{%- if enable_thinking is false %}<think></think>{% elif opens_thinking %}<think>{% endif %}{% endif %}"""


def write_model(path, architecture="qwen3moe"):
    """Its answers are noise, and never end."""
    from native_models import RECIPES
    from vocabularies import vocabulary_with
    from whole_models import write_whole_model

    def edit(keys, tensors):
        keys.update(vocabulary_with({"</think>": 4}))
        keys |= {"tokenizer.chat_template": TEMPLATE, f"{architecture}.context_length": 1 << 15}
        tensors["output.weight"][0][262:] = 0  # the logits of all that is not text

    write_whole_model(path, RECIPES[architecture], edit)
    return path


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


class Script:
    """Takes the place of a model's engine. A request gets the tokens of `text`, `step` of them at a time.

    An `ending` of None keeps it running after that, and one of "failed" raises `failure`.
    """

    is_lost = False

    def __init__(self, model):
        self._tokenizer, self._real, self._left = model.tokenizer, model._loaded.native, {}
        self.statistics, self.close = self._real.statistics, self._real.close
        self.requests = []
        self.say("hello")
        model._loaded.native = model._loaded.pump._engine = self

    def say(self, text, ending="end_token", step=1, failure=None):
        self._ids = self._tokenizer.encode(text, add_bos=False)
        self._ending, self._step, self._failure = ending, step, failure

    @property
    def prompt(self):
        return self._tokenizer.decode(self.requests[-1].prompt)

    @property
    def running(self):
        return len(self._left)

    def submit(self, prompt, **options):
        self.requests.append(request := SimpleNamespace(prompt=prompt, **options))
        self._left[id(request)] = list(self._ids)
        return id(request)

    def poll(self, request, seconds):
        left = self._left[request]
        tokens, left[: self._step] = [(number, -1.0, {}) for number in left[: self._step]], []
        if (ending := None if left else self._ending) is not None:
            del self._left[request]
        return SimpleNamespace(
            tokens=tokens,
            ending=ending,
            cached_tokens=2,
            read_tokens=2,
            drafts=(0, 0, 0),
            raise_failure=self._fail,
        )

    def _fail(self):
        raise self._failure

    def wait_for_news(self, seconds):
        time.sleep(0.005)
        return list(self._left)

    def cancel(self, request):
        self._left.pop(request, None)


class Server:
    def __init__(self, url, model=None, process=None):
        self.url, self.model, self.process, self.port = url, model, process, urlsplit(url).port

    # Both clients then check every response against the types of their API.
    def openai(self, key="none", **more):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True, **more
        )

    def anthropic(self, key="none"):
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, timeout=600, _strict_response_validation=True
        )

    def send(self, path, body=None, headers=None, method=None):
        """Gives the connection, with the response still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps({"model": "any", **body}) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *request, **more):
        with contextlib.closing(self.send(*request, **more)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        response.json = (
            json.loads(response.text) if "json" in response.getheader("content-type", "") else None
        )
        return response

    def metrics(self, **request):
        return {
            sample.name.removeprefix("gatefuse_") + sample.labels.get("status", ""): sample.value
            for family in text_string_to_metric_families(self.ask("/metrics", **request).text)
            for sample in family.samples
        }

    def is_idle(self):
        metrics = self.metrics()
        return not any(
            metrics[name]
            for name in ("open_answers", "running_requests", "waiting_requests", "cache_used_pages")
        )


@contextlib.contextmanager
def serving(model, **options):
    """In a thread of this process."""
    with _listening.listen("127.0.0.1", 0, has_key=False) as listener:
        running = _listening.server_for(application(model, "small", **options))
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Server(_listening.address_of(listener), model)
        finally:
            running.should_exit = running.force_exit = True
            thread.join()


@contextlib.contextmanager
def scripted(path, **options):
    model = Model(path, device="cpu", threads=1)
    with serving(model, **options) as server:
        server.script = Script(model)
        yield server


@contextlib.contextmanager
def command(path, *flags, program=(sys.executable, "-m", "gatefuse._llm_command"), **options):
    arguments = [*program, "serve", path, "--device", "cpu", "--port", "0", *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "the server did not start"
            yield Server(url, process=process)
        finally:
            process.kill()
