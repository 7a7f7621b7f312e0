"""What the subcommands of gatefuse-llm do. Each gives the exit code."""

import argparse
import contextlib
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gatefuse._advice import AdvisedError
from gatefuse._console import Console
from gatefuse._gguf import GGUFFile, locate, open_gguf
from gatefuse._vocabulary import Metadata
from gatefuse.llm import _perplexity, _settings
from gatefuse.llm._chat import Chat
from gatefuse.llm._loading import Loading
from gatefuse.llm._model import Model
from gatefuse.llm._prompts import Room, prompt_ids
from gatefuse.llm._reply import Reply
from gatefuse.llm._text_input import STANDARD_INPUT, read_lines, read_text, standard_input
from gatefuse.llm._tokenizer import PROMPT_BYTES, Tokenizer

_LOADING = ("device", "context", "cpu_experts", "threads", "precision")
_TEMPLATE_BYTES = 1 << 20
_PERPLEXITY_BYTES = 64 << 20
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
    """The decoder says what would fit, but knows nothing of this command."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"{error} (see --context, --cpu-experts and --device)") from None


class _Start:
    """A model's file, of which `prepare` has accepted the header: for a download, before the rest came."""

    def __init__(
        self, options: argparse.Namespace, prepare: Callable[[Tokenizer, Metadata], object] | None = None
    ) -> None:
        self.loading = _given(options, _LOADING, Loading)
        template = options.chat_template
        if template is not None and (os.path.exists(template) or {".", os.sep} & set(template)):
            template = read_text(template, None, _TEMPLATE_BYTES)

        def prepared(metadata: Metadata) -> Tokenizer:
            tokenizer = Tokenizer(metadata, template)
            if prepare is not None:
                prepare(tokenizer, metadata)
            return tokenizer

        def examine(header: GGUFFile) -> None:
            with _naming_flags():
                Loading(**self.loading).examine(header)
            prepared(header.metadata)

        self.path = locate(options.model, examine)
        with open_gguf(self.path) as file:
            self.tokenizer = prepared(file.metadata)

    def load(self, console: Console, **more: Any) -> Model:
        with _naming_flags():
            model = Model(self.path, tokenizer=self.tokenizer, progress=True, **self.loading | more)
        console.note(model.placement)
        return model


def _show(reply: Reply, console: Console) -> None:
    with console.answering():
        for piece in reply:
            console.write(*piece)
    if shortfall := reply._shortfall():
        console.note(AdvisedError(*shortfall))
    if reply.prompt_seconds:
        speed = f"{reply.prompt_tokens / reply.prompt_seconds:.1f} tokens/s"
        rate = f", {(len(reply.ids) - 1) / reply.decode_seconds:.1f} tokens/s" if reply.decode_seconds else ""
        console.note(f"prompt: {reply.prompt_tokens} tokens, {speed}; answer: {len(reply.ids)} tokens{rate}")


def _piped_text(options: argparse.Namespace, console: Console) -> str:
    """What a pipe or a redirection brings, unless that is the prompt's file. A terminal brings nothing."""
    if sys.stdin is None or options.prompt_file == STANDARD_INPUT or stat.S_ISCHR(os.fstat(0).st_mode):
        return ""
    if options.prompt_file is not None and os.path.samestat(os.fstat(0), os.stat(options.prompt_file)):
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


def _prompt(options: argparse.Namespace, console: Console) -> str:
    if options.prompt_file is not None:
        prompt = read_text(options.prompt_file, options.encoding, PROMPT_BYTES)
    else:
        prompt = options.prompt
    piped = _piped_text(options, console)
    if options.prompt is None and not prompt and not piped:
        raise AdvisedError(
            "there is no prompt", "put it after the model, pipe it in, or give a $prompt_file with text"
        )
    return f"{piped.rstrip(chr(10))}\n\n{prompt}" if piped and prompt else piped or prompt


def run(options: argparse.Namespace, console: Console) -> int:
    settings = _given(options, _settings.NAMES, _settings.Settings)
    prompt, context = _prompt(options, console), 0

    def is_raw(tokenizer: Tokenizer) -> bool:
        return bool(options.raw or (not tokenizer.has_template and options.system is None))

    def prepare(tokenizer: Tokenizer, metadata: Metadata) -> None:
        nonlocal context
        room = Room(metadata, options.context)
        ids = room.fitting(prompt_ids(tokenizer, prompt, is_raw(tokenizer), options.system))
        context = room.choices(room.first, len(ids), options.max_tokens)[0]

    start = _Start(options, prepare)
    raw = is_raw(start.tokenizer)
    if raw and not options.raw:
        console.note("the file has no chat template, so the prompt is continued as it is")
    try:
        model = start.load(console, context=context)
    except MemoryError:
        if options.context is not None:
            raise
        model = start.load(console)  # which then takes as much context as the memory allows
    _show(model.stream(prompt, raw=raw, system=options.system, **settings), console)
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
    # A template that cannot serve is refused at once.
    start = _Start(options, lambda tokenizer, _: prompt_ids(tokenizer, "Hello", False, options.system))

    def tell(turns: int) -> None:
        dropped = f"{turns} turns were" if turns > 1 else "turn was"
        console.note(
            AdvisedError(f"the context is full, so the oldest {dropped} dropped", "$context sets its size")
        )

    conversation = Chat(start.load(console), system=options.system, on_drop=tell)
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
                _show(conversation.send(line, **settings), console)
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
