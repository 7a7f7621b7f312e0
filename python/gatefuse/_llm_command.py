"""The gatefuse-llm command. It lies outside gatefuse.llm, so that it can say what that lacks."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from gatefuse._console import Console, described
from gatefuse._extras import FOR_TEXT, require
from gatefuse._native import VERSION


def _cpu_experts(text: str) -> int | str:
    if text not in ("all", "auto") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a count, all or auto, got {text!r}")
    return int(text) if text.isdecimal() else text


def _add_model(parser: argparse.ArgumentParser, context_help: str, context: int | None = None) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, hf:OWNER/REPO[:QUANT] or hf:OWNER/REPO/FILE")
    add("--device", metavar="D", default="auto", help="cpu, cuda or vulkan (default: the best one present)")
    add("--context", metavar="N", type=int, default=context, help=context_help)
    add("--cpu-experts", metavar="N|all|auto", type=_cpu_experts, default="auto",
        help="the layers whose experts stay on the CPU (default: as few as need be)")  # fmt: skip
    add("--threads", metavar="N", type=int, default=0, help="of the CPU (default: all that may be used)")
    add("--precision", choices=["fast", "exact"], default="fast", help="of the matmuls (default: fast)")
    add("--encoding", metavar="E",
        help="of files and pipes without a byte-order mark (default: utf-8)")  # fmt: skip


def _add_generation(parser: argparse.ArgumentParser) -> None:
    _add_model(parser, "in tokens (default: 8192, or what the prompt needs, up to the trained length)")
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--chat-template",
        metavar="FILE|NAME",
        help="a Jinja file or a format's name, in place of the model's",
    )
    add("--max-tokens", metavar="N", type=int, help="of an answer (default: until it ends)")
    add(
        "--temperature",
        metavar="T",
        type=float,
        help="0 takes the most likely token (default: the file's, or 0.8)",
    )
    add("--top-k", metavar="N", type=int, help="0 keeps all tokens (default: the file's, or 40)")
    add("--top-p", metavar="P", type=float, help="(default: the file's, or 0.95)")
    add("--min-p", metavar="P", type=float, help="(default: the file's, or 0.05)")
    add("--seed", metavar="N", type=int, help="(default: a new one for each answer)")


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

    _add_generation(commands.add_parser("chat", help="hold a conversation"))

    perplexity = commands.add_parser("perplexity", help="measure how well the model predicts a text")
    _add_model(perplexity, "the tokens of a window, whose second half is scored (default: 512)", 512)
    perplexity.add_argument("text_file", metavar="TEXT_FILE", help="or - for standard input")
    perplexity.set_defaults(chat_template=None)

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
