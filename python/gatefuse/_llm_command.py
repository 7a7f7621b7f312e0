"""The gatefuse-llm command. It lies outside gatefuse.llm, so that it can say what that lacks."""

import argparse
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from gatefuse._console import Console, described
from gatefuse._extras import FOR_TEXT, require
from gatefuse._native import VERSION


def _cpu_experts(text: str) -> int | str:
    if text not in ("all", "auto") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a count, all or auto, got {text!r}")
    return int(text) if text.isdecimal() else text


def _token_ids(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected token ids with commas between, got {text!r}") from None


def _logit_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected ID=BIAS, such as 15=-2.5 or 15=-inf, got {text!r}"
        ) from None


def _template_option(text: str) -> tuple[str, object]:
    name, has_value, value = text.partition("=")
    if not has_value or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as enable_thinking=false, got {text!r}")
    try:
        # To a template, the string "False" would be true.
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except (RecursionError, ValueError):
        if value.lstrip().startswith(("[", "{")):
            raise argparse.ArgumentTypeError(f"the value of {name} is no valid JSON") from None
        return name, value


class _AddEntry(argparse.Action):
    """Collects the pairs of a repeated flag in a dict."""

    def __call__(self, parser: object, options: argparse.Namespace, pair: Any, flag: object = None) -> None:
        setattr(options, self.dest, (getattr(options, self.dest) or {}) | dict([pair]))


def _add_model(parser: argparse.ArgumentParser, context_help: str, context: int | None = None) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, hf:OWNER/REPO[:QUANT] or hf:OWNER/REPO/FILE")
    add("--device", metavar="D", default="auto",
        help="cpu, cuda, vulkan or GPUs such as cuda:0,cuda:1 (default: the best one present)")  # fmt: skip
    add("--context", metavar="N", type=int, default=context, help=context_help)
    add("--kv-type", choices=["f16", "q8_0"], default="f16",
        help="of the KV cache; q8_0 nearly halves its memory (default: f16)")  # fmt: skip
    add("--cpu-experts", metavar="N|all|auto", type=_cpu_experts, default="auto",
        help="the layers whose experts stay on the CPU (default: none, but a cache if need be)")  # fmt: skip
    add(
        "--gpu-memory",
        metavar="SIZE",
        help="the most to use of each GPU, such as 12GB (default: what is free)",
    )
    add("--lora", metavar="PATH", help="an adapter to apply: a folder of PEFT's, or a GGUF file")
    add("--threads", metavar="N", type=int, default=0, help="of the CPU (default: all that may be used)")
    add("--precision", choices=["fast", "exact"], default="fast", help="of the matmuls (default: fast)")
    add("--encoding", metavar="E",
        help="of files and pipes without a byte-order mark (default: utf-8)")  # fmt: skip


def _add_drafts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--draft", metavar="auto|none|lookup|head|MODEL", default="auto",
        help="who guesses tokens ahead (default: lookup in the text, and any MTP head)")  # fmt: skip
    add("--draft-tokens", metavar="N", type=int,
        help="the guesses of a round (default: by their acceptance and the load)")  # fmt: skip


def _add_generation(parser: argparse.ArgumentParser) -> None:
    _add_model(parser, "in tokens (default: the trained length, or as much of it as the memory holds)")
    _add_drafts(parser)
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--chat-template",
        metavar="FILE|NAME",
        help="a Jinja file or a format's name, in place of the model's",
    )
    add(
        "--template-option",
        metavar="NAME=VALUE",
        type=_template_option,
        action=_AddEntry,
        dest="template_options",
        help="such as enable_thinking=false; JSON or a word; may be repeated",
    )
    add("--messages", metavar="FILE", help="the conversation so far, as a JSON list of roles and contents")
    add("--max-tokens", metavar="N", type=int, help="of an answer (default: until it ends)")
    add("--stop", metavar="TEXT", action="append", help="an answer ends before it; may be repeated")
    add(
        "--temperature",
        "--temp",
        metavar="T",
        type=float,
        help="0 takes the most likely token (default: the file's, or 0.8)",
    )
    add("--top-k", metavar="N", type=int, help="0 keeps all tokens (default: the file's, or 40)")
    add("--top-p", metavar="P", type=float, help="(default: the file's, or 0.95)")
    add("--min-p", metavar="P", type=float, help="(default: the file's, or 0.05)")
    add("--seed", metavar="N", type=int, help="(default: a new one for each answer)")
    add(
        "--repetition-penalty",
        metavar="F",
        type=float,
        help="a factor against the tokens of the prompt and the answer (default: the file's, or 1)",
    )
    add("--presence-penalty", metavar="F", type=float, help="taken off the logits of the answer's tokens")
    add("--frequency-penalty", metavar="F", type=float, help="the same, for each time that a token came")
    add("--logit-bias", metavar="ID=BIAS", type=_logit_bias, action=_AddEntry,
        help="added to a token's logit; -inf forbids the token; may be repeated")  # fmt: skip
    add("--allowed-tokens", metavar="ID,...", type=_token_ids, help="the only tokens that may come")


def _add_serving(parser: argparse.ArgumentParser) -> None:
    _add_model(parser, "of one request (default: the trained length, or as much of it as the memory holds)")
    _add_drafts(parser)
    add = parser.add_argument
    add(
        "--chat-template",
        metavar="FILE|NAME",
        help="a Jinja file or a format's name, in place of the model's",
    )
    add("--host", metavar="H", default="127.0.0.1", help="any other needs a key (default: 127.0.0.1)")
    add("--port", metavar="N", type=int, default=8080, help="0 takes a free one (default: 8080)")
    add("--api-key", metavar="KEY", action="append",
        help="requests must bring it; may be repeated (default: those in GATEFUSE_API_KEY)")  # fmt: skip
    add("--allow-host", metavar="NAME", action="append", default=[],
        help="a name by which clients reach this machine; may be repeated")  # fmt: skip
    add("--allow-origin", metavar="URL", action="append", default=[],
        help="a web page that may use the server; may be repeated")  # fmt: skip
    add("--name", help="of the model, as clients see it (default: the file's)")
    add("--sequences", metavar="N", type=int,
        help="the requests that run at once (default: up to 256 on a GPU, and 16 on a CPU)")  # fmt: skip
    add("--cache-tokens", metavar="N", type=int, help="that all requests share (default: by the memory)")
    add("--queue", metavar="N", type=int, default=1024, help="the answers that may wait (default: 1024)")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gatefuse-llm", description="Text from a GGUF model.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="answer one prompt")
    _add_generation(run)
    run.add_argument("words", metavar="PROMPT", nargs="*", help="it follows any text that is piped in")
    prompt = run.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="the same as PROMPT")
    prompt.add_argument("--prompt-file", metavar="FILE", help="a text file, or - for standard input")
    run.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    run.add_argument("--json-schema", metavar="FILE", help="the answer will be JSON that satisfies it")
    run.add_argument(
        "--log-probabilities",
        metavar="N",
        type=int,
        help="print each token as a line of JSON, with its log-probability and the N likeliest",
    )

    chat = commands.add_parser("chat", help="hold a conversation")
    _add_generation(chat)
    chat.set_defaults(log_probabilities=None)

    _add_serving(
        commands.add_parser("serve", help="answer over HTTP, as OpenAI's and Anthropic's servers do")
    )

    perplexity = commands.add_parser("perplexity", help="measure how well the model predicts a text")
    _add_model(perplexity, "the tokens of a window, whose second half is scored (default: 512)", 512)
    perplexity.add_argument("text_file", metavar="TEXT_FILE", help="or - for standard input")
    perplexity.set_defaults(chat_template=None, draft="none", draft_tokens=None)

    if not arguments or arguments[0] != "run":
        return parser.parse_args(arguments)
    # Only this way of parsing lets options stand between the model and the prompt.
    options = run.parse_intermixed_args(arguments[1:], argparse.Namespace(command="run"))
    if options.words:
        if options.prompt is not None or options.prompt_file is not None:
            run.error("expected one of PROMPT, --prompt and --prompt-file; quote a prompt of several words")
        options.prompt = " ".join(options.words)
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    if sys.stderr is None:  # print would then write the notes among the answer
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale can spell what a model writes
    console = Console()
    try:
        if sys.stdout is None:
            raise OSError("standard output is closed, so the answer would be lost")
        require("gatefuse-llm", *FOR_TEXT, "prompt_toolkit", "webencodings")
        from gatefuse.llm import _commands

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: console.note(message)
            return int(getattr(_commands, options.command)(options, console))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        print(f"gatefuse-llm: error: {described(error)}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
