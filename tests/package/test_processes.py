"""The installed package as a whole: its command, its imports, threads, forks and exits."""

import importlib.metadata
import inspect
import shlex
import subprocess
import sys
import sysconfig
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from calls import BY_NAME, floats

import gatefuse
import gatefuse.torch

COMMAND = Path(sysconfig.get_path("scripts"), "gatefuse")


def python(code, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_the_command_is_installed(layer_file):
    assert gatefuse.__version__ in subprocess.check_output([COMMAND, "--version"], text=True)
    report = subprocess.check_output([COMMAND, "moe", layer_file, "--device", "cpu"], text=True)
    assert "3 of 8 a token, hidden 256" in report


def test_numpy_is_the_only_requirement():
    assert importlib.metadata.version("gatefuse") == gatefuse.__version__
    assert [line for line in importlib.metadata.requires("gatefuse") if "extra" not in line] == [
        "numpy<3,>=1.24"
    ]
    output = python("""
        import sys
        sys.modules.update(torch=None, transformers=None, tokenizers=None, ml_dtypes=None, gguf=None)
        import gatefuse, numpy
        print(gatefuse.route(numpy.float32([[1, 3, 2]]), 2)[0])
        try:
            import gatefuse.torch
        except ImportError as error:
            print(error)
    """)
    assert output == "[[1 2]]\ngatefuse.torch lacks packages; add them with: pip install 'torch<3,>=2.11'\n"


@pytest.mark.parametrize("module", [gatefuse, gatefuse.torch])
def test_types_and_docstrings_are_shipped(module):
    folder = Path(gatefuse.__file__).parent
    assert (folder / "py.typed").exists()
    assert (folder / "_native.pyi").exists()
    for name in module.__all__:
        value = getattr(module, name)
        assert value.__doc__, name
        assert not inspect.isfunction(value) or "return" in value.__annotations__, name


@pytest.mark.parametrize("backend", ["cuda", "vulkan"])
def test_a_back_end_that_was_left_out_gives_its_command(backend):
    if getattr(gatefuse._native, f"HAS_{backend.upper()}"):
        pytest.skip("it was built")
    x = floats(1, 8)
    for use in (lambda: gatefuse.to_device(x, backend), lambda: gatefuse.residual_norm(x, device=backend)):
        with pytest.raises(gatefuse.UnsupportedError) as error:
            use()
        command = shlex.split(str(error.value).rpartition(": ")[2])
        assert command[:4] == [sys.executable, "-m", "pip", "install"]
        assert f"--config-settings=cmake.define.GATEFUSE_{backend.upper()}=ON" in command
    result = subprocess.run(
        [COMMAND, "moe", "--device", backend], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1
    assert result.stderr.endswith(f"--config-settings=cmake.define.GATEFUSE_{backend.upper()}=ON .\n")


def test_threads_get_the_same_bits(layer_file, device):
    layer = gatefuse.MoE.from_gguf(layer_file, device=device)
    inputs = [floats(tokens, 256) for tokens in (1, 40, 3, 17)]
    expected = [layer(x).tobytes() for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: layer(x).tobytes(), inputs * 25)) == expected * 25


def test_a_call_releases_the_gil():
    """With no switching by time, another thread can see the call at work only if it lets go."""
    x, w, out = floats(128, 512), floats(512, 512), np.zeros((128, 512), np.float32)
    events, interval = [], sys.getswitchinterval()

    def call():
        gatefuse.linear(x, w, out=out, device="reference")
        events.append("finished")

    call()
    events.clear()
    sys.setswitchinterval(1000)
    try:
        thread = threading.Thread(target=call)
        thread.start()
        events.append("ran meanwhile")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["ran meanwhile", "finished"]


def test_calls_keep_no_reference():
    arguments = BY_NAME["linear"].convert(np.asarray)
    arrays = [arguments["x"], arguments["w"].data, arguments["bias"]]
    before = [sys.getrefcount(array) for array in arrays]
    gatefuse.linear(**arguments)
    with pytest.raises(ValueError, match="precision"):
        gatefuse.linear(**arguments | {"precision": 0})
    assert [sys.getrefcount(array) for array in arrays] == before


BUSY_THREADS = """
    import os, sys, threading, gatefuse, numpy
    gatefuse.set_threads(2)
    layer, x = gatefuse.MoE.from_gguf(sys.argv[1]), numpy.ones((8, 256), "float32")
    expected = layer(x).tobytes()
    def work():
        while True:
            layer(x)
    for _ in range(2):
        threading.Thread(target=work, daemon=True).start()
"""


def test_forks_and_an_exit_while_other_threads_call(layer_file):
    forks = """
    for _ in range(10):
        if os.fork() == 0:
            os._exit(layer(x).tobytes() != expected)
        print(os.wait()[1], end="")
    """
    assert python(BUSY_THREADS + forks, layer_file) == "0" * 10


def test_a_gpu_is_refused_after_a_fork(gpu):
    code = """
        import os, sys, gatefuse, numpy
        x = gatefuse.to_device(numpy.ones((1, 8), "float32"), sys.argv[1])
        if os.fork() == 0:
            try:
                gatefuse.residual_norm(x)
            except RuntimeError as error:
                del x
                print(error, flush=True)
            os._exit(0)
        print(os.wait()[1], gatefuse.residual_norm(x).numpy().round().sum())
    """
    assert python(code, gpu).endswith("start processes with 'spawn'\n0 8.0\n")
