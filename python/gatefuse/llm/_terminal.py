"""What the subcommands of gatefuse-llm do. Answers go to standard output, and all else to standard error."""

import argparse
import contextlib
import io
import json
import pathlib
import sys
from typing import Any

from gatefuse._gguf import Path, open_gguf
from gatefuse.llm import _perplexity
from gatefuse.llm._chat import Chat
from gatefuse.llm._generation import Settings, require_room
from gatefuse.llm._hub import locate
from gatefuse.llm._model import Model, prompt_ids
from gatefuse.llm._reply import Reply
from gatefuse.llm._tokenizer import Tokenizer

_DEFAULT_CONTEXT = 8192


def _note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


def _read_text(path: str) -> str:
    data = sys.stdin.buffer.read() if path == "-" else pathlib.Path(path).read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: expected text in UTF-8 or UTF-16, but {error}") from None


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in Settings.__dataclass_fields__}
    given = {name: value for name, value in given.items() if value is not None}
    Settings(**given)  # refuses a wrong one before the model loads
    return given


def _load(path: Path, options: argparse.Namespace, tokenizer: Tokenizer) -> Model:
    names = ("device", "context", "cpu_experts", "threads", "precision")
    model = Model(
        path, tokenizer=tokenizer, progress=True, **{name: getattr(options, name) for name in names}
    )
    _note(model.placement)
    return model


def _show(reply: Reply) -> None:
    dim, plain = ("\033[2m", "\033[0m") if sys.stderr.isatty() else ("", "")
    is_thinking = False
    try:
        for text, thinking in reply:
            if thinking != is_thinking:
                print(
                    f"{dim}[thinking]" if thinking else f"\n[end of thinking]{plain}",
                    file=sys.stderr,
                    flush=True,
                )
                is_thinking = thinking
            print(text, end="", file=sys.stderr if thinking else sys.stdout, flush=True)
    finally:
        print(end=f"{plain}\n" if is_thinking else "", file=sys.stderr, flush=True)
        print(flush=True)
    if reply.ending == "context":
        _note("the context is full; --context makes it longer")
    if reply.prompt_seconds:
        speeds = (
            f"prompt: {reply.prompt_tokens} tokens, {reply.prompt_tokens / reply.prompt_seconds:.1f} tokens/s"
        )
        rate = f", {(len(reply.ids) - 1) / reply.decode_seconds:.1f} tokens/s" if reply.decode_seconds else ""
        _note(f"{speeds}; answer: {len(reply.ids)} tokens{rate}")


def run(options: argparse.Namespace) -> None:
    settings = _settings(options)
    prompt = options.prompt if options.prompt_file is None else _read_text(options.prompt_file)
    path = locate(options.model)
    with open_gguf(path) as file:
        tokenizer = Tokenizer(file.metadata)
        trained = file.metadata.get(f"{file.metadata.get('general.architecture')}.context_length")
    raw = options.raw
    if not raw and not tokenizer.has_template and options.system is None:
        _note("the file has no chat template, so the prompt is continued as it is")
        raw = True
    usual = min(trained, _DEFAULT_CONTEXT) if isinstance(trained, int) else _DEFAULT_CONTEXT
    require_room(prompt_ids(tokenizer, prompt, raw, options.system), options.context or usual)
    _show(_load(path, options, tokenizer).stream(prompt, raw=raw, system=options.system, **settings))


def chat(options: argparse.Namespace) -> None:
    settings = _settings(options)
    path = locate(options.model)
    tokenizer = Tokenizer.from_gguf(path)
    prompt_ids(tokenizer, "Hello", False, options.system)  # refuses a template that cannot serve

    def tell(turns: int) -> None:
        _note(
            f"the context is full, so the oldest {f'{turns} turns were' if turns > 1 else 'turn was'} dropped"
        )

    conversation = Chat(_load(path, options, tokenizer), system=options.system, on_drop=tell)
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        _note("Ctrl-C stops an answer, and Ctrl-D ends the conversation")
    while True:
        try:
            line = input("> " if is_typed else "").strip().lstrip("\ufeff")
        except EOFError:
            return
        try:
            if line:
                _show(conversation.send(line, **settings))
        except KeyboardInterrupt:
            _note("stopped")
        except ValueError as error:
            _note(str(error))


def perplexity(options: argparse.Namespace) -> None:
    text = _read_text(options.text_file)
    path = locate(options.model)
    model = _load(path, options, Tokenizer.from_gguf(path))
    print(f"perplexity: {_perplexity.perplexity(model, text, window=options.context, progress=True):.4f}")
