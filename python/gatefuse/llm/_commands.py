"""What the subcommands of gatefuse-llm do. Each gives the exit code."""

import argparse
import contextlib
import json
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from gatefuse._advice import AdvisedError
from gatefuse._console import Console
from gatefuse._extras import FOR_SERVING, require
from gatefuse._gguf import GGUFFile, locate, open_gguf
from gatefuse.llm import _perplexity, _settings
from gatefuse.llm._chat import Chat
from gatefuse.llm._grammar import schema_text
from gatefuse.llm._loading import Loading
from gatefuse.llm._masks import check_schema
from gatefuse.llm._messages import PROMPT_BYTES, check_messages
from gatefuse.llm._model import Model
from gatefuse.llm._prompts import Prompt, Question, Room
from gatefuse.llm._reply import Reply
from gatefuse.llm._text_input import STANDARD_INPUT, read_lines, read_text, standard_input
from gatefuse.llm._tokenizer import Tokenizer

_LOADING = (
    "device",
    "context",
    "kv_type",
    "cpu_experts",
    "gpu_memory",
    "threads",
    "precision",
    "lora",
    "draft",
    "draft_tokens",
)
_TEMPLATE_BYTES = 1 << 20
_PERPLEXITY_BYTES = 64 << 20
_ANSWER_ROOM = 2048  # where the memory limits the context, `run` asks for this much beyond its prompt
_ENDING_FLAGS = {"max_tokens": "--max-tokens", "stop": "--stop"}
_CHAT_HELP = """\
/clear  forgets the conversation, but for the system message
/exit   ends it, as /bye and Ctrl-D do
/help   shows this
Ctrl-C stops an answer, or clears the line. The arrow keys bring back earlier messages, and
Alt-Enter starts a new line within a message."""


def _given(
    options: argparse.Namespace, names: tuple[str, ...], check: Callable[..., object]
) -> dict[str, Any]:
    """The options that were given. A wrong one is refused before any work."""
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    for name, value in given.items():
        try:
            check(**{name: value})
        except ValueError as error:
            raise AdvisedError(str(error), f"change ${name}") from None
    return given


@contextlib.contextmanager
def _naming_flags() -> Iterator[None]:
    """The engine says what would fit, but knows nothing of this command."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(
            f"{error} (see --context, --kv-type, --cpu-experts, --gpu-memory and --device)"
        ) from None


class _Start:
    """A model's file, of which `prepare` has accepted the header: for a download, before the rest came."""

    def __init__(
        self,
        options: argparse.Namespace,
        prepare: Callable[[Tokenizer, GGUFFile, Loading], object] | None = None,
    ) -> None:
        self._given: dict[str, Any] = _given(options, _LOADING, Loading) | {"sequences": 1}
        loading, template = Loading(**self._given), options.chat_template
        if template is not None and (os.path.exists(template) or {".", os.sep} & set(template)):
            template = read_text(template, None, _TEMPLATE_BYTES)

        def prepared(file: GGUFFile) -> Tokenizer:
            loading.refuse_unknown(file)
            tokenizer = Tokenizer(file.metadata, template)
            if prepare is not None:
                prepare(tokenizer, file, loading)
            return tokenizer

        def examine(header: GGUFFile) -> None:
            loading.plan(header)
            prepared(header)

        with _naming_flags():
            self.path = locate(options.model, examine)
            with open_gguf(self.path) as file:
                self.tokenizer = prepared(file)

    def load(self, console: Console, **more: Any) -> Model:
        with _naming_flags():
            model = Model(self.path, tokenizer=self.tokenizer, progress=True, **self._given | more)
        console.note(model.placement)
        return model


def _show(reply: Reply, console: Console) -> None:
    with reply, console.answering():
        for piece in reply:
            console.write(piece.text, piece.thinking)
    _sum_up(reply, console)


def _show_probabilities(reply: Reply, tokenizer: Tokenizer, console: Console) -> None:
    """A line of JSON for each token."""

    def entry(number: int, value: float) -> dict[str, object]:
        data = tokenizer._vocabulary.bytes_of(number) if number < len(tokenizer) else b""
        return {"id": number, "text": data.decode(errors="replace"), "log_probability": value}

    shown = 0
    with reply:
        for _ in chain(reply, [None]):  # the last tokens may bring no piece
            for number, value, likeliest in reply.log_probabilities[shown:]:
                others = [entry(*other) for other in likeliest.items()]
                print(json.dumps(entry(number, value) | {"likeliest": others}), flush=True)
                shown += 1
    _sum_up(reply, console)


def _sum_up(reply: Reply, console: Console) -> None:
    if shortfall := reply._shortfall():
        console.note(AdvisedError(*shortfall))
    if not reply.prompt_seconds:
        return
    prompt = (
        f"prompt: {reply.prompt_tokens} tokens, {reply.prompt_tokens / reply.prompt_seconds:.1f} tokens/s"
    )
    prompt += f", after {reply.cached_tokens} cached" if reply.cached_tokens else ""
    answer = f"answer: {len(reply.ids)} tokens"
    answer += f", {(len(reply.ids) - 1) / reply.decode_seconds:.1f} tokens/s" if reply.decode_seconds else ""
    answer += f", ended by {_ENDING_FLAGS[reply.ending]}" if reply.ending in _ENDING_FLAGS else ""
    if (drafts := reply.drafts).drafted_tokens:
        answer += f"; drafts: {drafts.accepted_tokens} of {drafts.drafted_tokens} accepted"
        answer += f", {drafts.tokens_per_round:.2f} tokens a round"
    console.note(f"{prompt}; {answer}")


def _sum_up_experts(model: Model, console: Console) -> None:
    statistics = model.statistics()
    counts = [statistics[name] for name in ("expert_hits", "experts_copied", "experts_on_cpu")]
    if total := sum(counts):
        hits, copied, computed = (f"{count / total:.0%}" for count in counts)
        console.note(f"experts so far: {hits} found on the GPU, {copied} copied there, {computed} on the CPU")


def _stored_messages(options: argparse.Namespace) -> list[dict[str, Any]]:
    if options.messages is None:
        return []
    text = read_text(options.messages, options.encoding, PROMPT_BYTES)
    try:
        messages = json.loads(text)
        if not isinstance(messages, list) or not messages:
            raise ValueError("expected a list of messages")
        check_messages(messages, {})
    except (RecursionError, ValueError) as error:
        advice = '$messages takes JSON such as [{"role": "user", "content": "Hello"}]'
        raise AdvisedError(f"{options.messages}: {error}", advice) from None
    return messages


def _stored_schema(options: argparse.Namespace) -> dict[str, Any] | None:
    if options.json_schema is None:
        return None
    text = read_text(options.json_schema, options.encoding, PROMPT_BYTES)
    try:
        check_schema(schema_text(schema := json.loads(text), "json_schema"))
    except (RecursionError, ValueError) as error:
        advice = '$json_schema takes a file of JSON such as {"type": "object"}'
        raise AdvisedError(f"{options.json_schema}: {error}", advice) from None
    return dict(schema)


def _piped_text(options: argparse.Namespace, console: Console) -> str:
    """What a pipe or a redirection brings, unless a flag names that file. A terminal brings nothing."""
    files = [
        path for path in (options.prompt_file, options.messages, options.json_schema) if path is not None
    ]
    if sys.stdin is None or STANDARD_INPUT in files or stat.S_ISCHR(os.fstat(0).st_mode):
        return ""
    if any(os.path.samestat(os.fstat(0), os.stat(path)) for path in files):
        return ""
    # Some programs hand down a pipe that they never write to.
    reminder = threading.Timer(
        2, console.note, ["waiting for the end of standard input; </dev/null skips it"]
    )
    reminder.start()
    try:
        return read_text(STANDARD_INPUT, options.encoding, PROMPT_BYTES)
    finally:
        reminder.cancel()


def _prompt(options: argparse.Namespace, console: Console) -> Prompt:
    messages = _stored_messages(options)
    if options.prompt_file is not None:
        prompt = read_text(options.prompt_file, options.encoding, PROMPT_BYTES)
    else:
        prompt = options.prompt
    piped = _piped_text(options, console)
    if options.prompt is None and not prompt and not piped:
        if messages:
            return messages
        raise AdvisedError(
            "there is no prompt", "put it after the model, pipe it in, or give a $prompt_file with text"
        )
    text = f"{piped.rstrip(chr(10))}\n\n{prompt}" if piped and prompt else piped or prompt
    return [*messages, {"role": "user", "content": text}] if messages else text


def _context_for(question: Question, max_tokens: int | None, file: GGUFFile, loading: Loading) -> int | None:
    """The context to ask for. On a GPU, one past the default takes memory from the experts."""
    facts = loading.plan(file)
    default, trained = facts["context"], facts["trained_context"]
    length = len(Room(loading.context or trained, trained).fitting(question.ids()))
    answer = _ANSWER_ROOM if max_tokens is None else min(max_tokens, _ANSWER_ROOM)
    wanted = min(length + answer, trained)
    if loading.context is not None or wanted <= default:
        return loading.context
    with contextlib.suppress(MemoryError):
        replace(loading, context=wanted).plan(file)
        return int(wanted)
    return length if length > default else None


def run(options: argparse.Namespace, console: Console) -> int:
    settings = _given(options, _settings.NAMES, _settings.Settings)
    settings["json_schema"] = _stored_schema(options)
    prompt, context = _prompt(options, console), None
    needs_template = bool(options.messages or options.template_options or options.system is not None)

    def asked(tokenizer: Tokenizer) -> dict[str, Any]:
        raw = options.raw or not (tokenizer.has_template or needs_template)
        return {"raw": raw, "system": options.system, "template_options": options.template_options}

    def prepare(tokenizer: Tokenizer, file: GGUFFile, loading: Loading) -> None:
        nonlocal context
        _settings.Settings(**settings).require_ids_below(len(tokenizer))
        question = Question(tokenizer, prompt, **asked(tokenizer))
        context = _context_for(question, options.max_tokens, file, loading)

    start = _Start(options, prepare)
    if asked(start.tokenizer)["raw"] and not options.raw:
        console.note("the file has no chat template, so the prompt is continued as it is")
    model = start.load(console, context=context)
    reply = model.stream(prompt, **asked(start.tokenizer), **settings)
    if options.log_probabilities is None:
        _show(reply, console)
    else:
        _show_probabilities(reply, start.tokenizer, console)
    _sum_up_experts(model, console)
    return 0


def _typed_messages(console: Console) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    # The history stays in memory, since a conversation may be private.
    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))
    console.note("/help lists the commands, and Ctrl-D ends the conversation")
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                console.note("Ctrl-D or /exit ends the conversation")
        except EOFError:
            return


def chat(options: argparse.Namespace, console: Console) -> int:
    settings = _given(options, _settings.NAMES, _settings.Settings)
    is_typed = standard_input().isatty()
    lines = (
        _typed_messages(console) if is_typed else read_lines(STANDARD_INPUT, options.encoding, PROMPT_BYTES)
    )
    greeting = [*_stored_messages(options), {"role": "user", "content": "Hello"}]

    def opening(tokenizer: Tokenizer) -> Question:
        return Question(tokenizer, greeting, False, options.system, options.template_options)

    def prepare(tokenizer: Tokenizer, *_: object) -> None:
        _settings.Settings(**settings).require_ids_below(len(tokenizer))
        opening(tokenizer).ids()  # a template that cannot serve is refused at once

    start = _Start(options, prepare)

    def tell(turns: int) -> None:
        dropped = f"{turns} turns were" if turns > 1 else "turn was"
        console.note(
            AdvisedError(f"the context is full, so the oldest {dropped} dropped", "$context sets its size")
        )

    model = start.load(console)
    conversation = Chat(model, on_drop=tell)
    conversation.messages += map(dict, opening(start.tokenizer).messages[:-1])
    has_failed = False
    for line in map(str.strip, lines):
        try:
            if line in ("/exit", "/bye"):
                break
            if line == "/help":
                print(_CHAT_HELP, file=sys.stderr, flush=True)
            elif line == "/clear":
                conversation.clear()
                console.note("the conversation starts anew")
            elif line:
                _show(conversation.send(line, template_options=options.template_options, **settings), console)
                _sum_up_experts(model, console)
        except KeyboardInterrupt:
            console.note("stopped")
        except (MemoryError, ValueError) as error:
            console.note(error)
            has_failed = True
    # A person has seen each failure, and a script has only this.
    return int(has_failed and not is_typed)


def perplexity(options: argparse.Namespace, console: Console) -> int:
    _given(options, ("context",), lambda context: _perplexity.as_window(context))
    text = read_text(options.text_file, options.encoding, _PERPLEXITY_BYTES)
    model = _Start(options).load(console)
    print(f"perplexity: {_perplexity.perplexity(model, text, window=options.context, progress=True):.4f}")
    return 0


def serve(options: argparse.Namespace, console: Console) -> int:
    require("gatefuse-llm serve", *FOR_SERVING)
    from gatefuse.serve._command import serve

    return serve(options, console)
