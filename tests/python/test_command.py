"""Usage, `devices`, `check`, and what goes to which stream."""

import os
import pty
import re
import threading
from pathlib import Path

import pytest

SMALL_CHECK = ("check", "--small", "--filter", "combine/")


def test_version(gatefuse):
    assert re.fullmatch(r"gatefuse \d+\.\d+\.\d+\n", gatefuse.output("--version"))


@pytest.mark.parametrize("command", ["", "moe", "bench", "bench moe", "check", "inspect", "devices"])
def test_help(gatefuse, command):
    assert f"gatefuse {command}" in gatefuse.output(*command.split(), "--help")


@pytest.mark.parametrize("command", [(), ("bench",)])
def test_missing_subcommand(gatefuse, command):
    result = gatefuse.run(*command)
    assert (result.returncode, result.stdout) == (2, "")
    assert "moe" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("frobnicate", "frobnicate"),
        ("inspect", "FILE"),
        ("moe --tokens 0", "--tokens"),
        ("moe --tokens 1e3", "'1e3'"),
        ("moe --tokens 99999999999999999999", "--tokens"),
        ("moe --tokens 2 --input x.npy", "excludes"),
        ("moe --layer -1", "--layer"),
        ("moe --threads -2", "--threads"),
        ("moe --precision high", "fast, exact"),
        ("bench moe --tokens 1,,8", "--tokens"),
        ("bench moe --skew nan", "--skew"),
        ("bench moe --shape huge", "qwen3-30b-a3b"),
        ("bench moe model.gguf --shape olmoe", "excludes"),
    ],
)
def test_misuse(gatefuse, arguments, complaint):
    assert complaint in gatefuse.error(*arguments.split(), code=2)


@pytest.mark.parametrize("command", ["moe", "bench moe", "check"])
def test_unknown_device_or_kernels(gatefuse, command):
    assert "'tpu'" in gatefuse.error(*command.split(), "--device", "tpu")
    assert "cuda:99" in gatefuse.error(*command.split(), "--device", "cuda:99")
    assert "portable" in gatefuse.error(*command.split(), "--device", "cpu", "--kernels", "magic")


def test_layer_needs_a_file(gatefuse):
    assert "needs a FILE" in gatefuse.error("moe", "--layer", 3)


def test_devices(gatefuse):
    text = gatefuse.output("devices")
    assert {"cuda", "cpu", "reference"} <= set(re.findall(r"^[a-z]+", text, re.M))
    assert text.count("(the default)") == 1


def test_the_support_table_in_the_docs_is_current(gatefuse):
    assert gatefuse.output("formats") in (Path(__file__).parents[2] / "docs/formats.md").read_text()


def test_a_lower_cpu_level_can_be_forced(gatefuse):
    def level(name):
        return {"env": {**os.environ, "GATEFUSE_CPU_LEVEL": name}}

    assert re.search(
        "^cpu .*\n.*\n +kernels: portable$", gatefuse.run("devices", **level("portable")).stdout, re.M
    )
    assert "GATEFUSE_CPU_LEVEL" in gatefuse.error("moe", "--device", "cpu", **level("sse9"))


def test_check(gatefuse, device):
    text = gatefuse.output(*SMALL_CHECK, "--device", device, "--verbose")
    cases = re.findall(r"^ok +combine/", text, re.M)
    assert cases
    assert f"{len(cases)} passed, 0 failed" in text


def test_check_that_selects_nothing_fails(gatefuse):
    assert "no-such-case" in gatefuse.error("check", "--filter", "no-such-case")


def test_progress_only_on_a_terminal(gatefuse):
    assert gatefuse.run(*SMALL_CHECK).stderr == ""
    screen, terminal = pty.openpty()
    shown = bytearray()

    def watch():
        while not shown.endswith(b"end"):
            shown.extend(os.read(screen, 4096))

    watcher = threading.Thread(target=watch)
    watcher.start()
    result = gatefuse.run(*SMALL_CHECK, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    os.write(terminal, b"end")
    watcher.join()
    os.close(screen)
    os.close(terminal)
    assert "\x1b" not in result.stdout
    assert b"combine/" in shown
    assert shown.endswith(b"\r\x1b[Kend")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
def test_full_standard_output(gatefuse):
    with open("/dev/full", "w") as full:
        assert "standard output" in gatefuse.error("devices", stdout=full)
