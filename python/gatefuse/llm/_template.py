"""Runs a file's chat template, which is a program from a stranger, in a sandbox with limits."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gatefuse._advice import AdvisedError
from gatefuse._chat_formats import as_jinja
from gatefuse.llm._messages import Message, TemplateOptions
from gatefuse.llm._template_limits import ran_out_of_time

# Some real templates look through all messages for each one.
_SECONDS, _SECONDS_PER_MESSAGE = 1.5, 0.01
_PROBE = "gatefuse0probe"


class _Worker:
    """One process of _template_worker.py serves all templates. It starts when it is first needed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()

    def ask(self, request: Mapping[str, Any]) -> dict[str, str]:
        line = json.dumps(request, ensure_ascii=False).encode(errors="replace") + b"\n"
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = self._start()
            process, reply = self._process, b""
            assert process.stdin is not None and process.stdout is not None
            try:
                process.stdin.write(line)
                process.stdin.flush()
                reply = process.stdout.readline()
            except OSError:  # the process has ended
                pass
            finally:
                if not reply.endswith(b"}\n"):  # also after an interrupt, when a reply may still be coming
                    self.stop()
        if reply.endswith(b"}\n"):
            return dict(json.loads(reply))
        if ran_out_of_time(process.returncode, reply):
            return {"error": f"it computes for longer than {request['seconds']:.1f} s"}
        return {"error": f"the process that ran it ended with the status {process.returncode}"}

    @staticmethod
    def _start() -> "subprocess.Popen[bytes]":
        program = Path(__file__).with_name("_template_worker.py")
        # It finds Jinja where this process does, and its own session keeps Ctrl-C from it.
        start = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], None, '__main__')"
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", start, program, *map(str, sys.path), program.parent],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


_worker = _Worker()
atexit.register(_worker.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_worker.forget)


class ChatTemplate:
    def __init__(self, source: str, names: Mapping[str, str]) -> None:
        self._names = names
        self._kept_roles = set[str]()
        try:
            self._source = as_jinja(source)
        except ValueError as error:
            raise self._error(str(error)) from None

    def render(self, messages: Sequence[Message], opens_answer: bool, options: TemplateOptions) -> str:
        text = self._rendered(messages, opens_answer, options)
        roles = {message.get("role") for message in messages}
        if "user" in roles and not self._keeps("user", options):
            raise self._error("it leaves the user's message out")
        if "system" in roles and not self._keeps("system", options):
            raise AdvisedError(
                "tokenizer.chat_template: it leaves a system message out",
                "put that text into the prompt, and not into $system",
            )
        return text

    def _keeps(self, role: str, options: TemplateOptions) -> bool:
        # Only a yes is remembered, or one caller's options could have the role refused for all.
        if role not in self._kept_roles:
            question = [{"role": "user", "content": "Hello"}] if role == "system" else []
            if _PROBE in self._rendered([{"role": role, "content": _PROBE}, *question], True, options):
                self._kept_roles.add(role)
        return role in self._kept_roles

    def _rendered(self, messages: Sequence[Message], opens_answer: bool, options: TemplateOptions) -> str:
        names = {**options, **self._names, "messages": messages, "add_generation_prompt": opens_answer}
        seconds = _SECONDS + _SECONDS_PER_MESSAGE * len(messages)
        reply = _worker.ask({"source": self._source, "names": names, "seconds": seconds})
        if "error" in reply:
            raise self._error(reply["error"])
        return reply["text"]

    @staticmethod
    def _error(problem: str) -> AdvisedError:
        return AdvisedError(f"tokenizer.chat_template: {problem}", "$chat_template gives another template")
