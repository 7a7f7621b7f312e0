"""The gatefuse-llm command. It lies outside gatefuse.llm, so that it can say what that lacks."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from gatefuse._native import VERSION


def _cpu_experts(text: str) -> int | str:
    if text not in ("all", "auto") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a count, all or auto, got {text!r}")
    return int(text) if text.isdecimal() else text


def _add_model(parser: argparse.ArgumentParser, context_help: str, context: int | None = None) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, or hf:OWNER/REPO[:QUANT]")
    add("--device", metavar="D", default="auto", help="cpu, cuda or vulkan (default: the best one present)")
    add("--context", metavar="N", type=int, default=context, help=context_help)
    add("--cpu-experts", metavar="N|all|auto", type=_cpu_experts, default="auto",
        help="the layers whose experts stay on the CPU (default: as few as need be)")  # fmt: skip
    add("--threads", metavar="N", type=int, default=0, help="of the CPU (default: all that may be used)")
    add("--precision", choices=["fast", "exact"], default="fast", help="of the matmuls (default: fast)")


def _add_generation(parser: argparse.ArgumentParser) -> None:
    _add_model(parser, "in tokens (default: the smaller of 8192 and the trained length)")
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-tokens", metavar="N", type=int, help="of an answer (default: until it ends)")
    add("--temperature", metavar="T", type=float, help="0 takes the most likely token (default: 0.8)")
    add("--top-k", metavar="N", type=int, help="0 keeps all tokens (default: 40)")
    add("--top-p", metavar="P", type=float, help="(default: 0.95)")
    add("--min-p", metavar="P", type=float, help="(default: 0.05)")
    add("--seed", metavar="N", type=int, help="(default: a new one for each answer)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gatefuse-llm", description="Text from a GGUF model.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="answer one prompt")
    prompt = run.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-file", metavar="FILE", help="a text file, or - for standard input")
    run.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    _add_generation(run)

    _add_generation(commands.add_parser("chat", help="hold a conversation, one line a message"))

    perplexity = commands.add_parser("perplexity", help="measure how well the model predicts a text")
    _add_model(perplexity, "the tokens of a window, whose second half is scored (default: 512)", 512)
    perplexity.add_argument("text_file", metavar="TEXT_FILE", help="or - for standard input")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale can spell what a model writes
    try:
        from gatefuse.llm import _terminal

        getattr(_terminal, options.command)(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        print(f"gatefuse-llm: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
