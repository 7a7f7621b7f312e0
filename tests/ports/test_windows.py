"""The build for Windows in the folder GATEFUSE_WINDOWS, under Wine. `.ci/run windows` runs this."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import jinja2
import numpy as np
import pytest
from model_files import write_model
from numpy_moe import TOLERANCES, Layer, Model, row_errors
from released_logits import PROGRAM, assert_gives_released_logits

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(os.environ["GATEFUSE_WINDOWS"]).absolute() / "bin"
FOREIGN = "Größe 模型 🦙"  # which no one code page holds
each_device = pytest.mark.parametrize("device", ["cpu", "vulkan"])


def run(*arguments, code=0):
    command = ["wine", PROGRAMS / "gatefuse.exe", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stderr if code else result.stdout


def assert_runs_a_layer(path, layer):
    x = layer.clear_input(5)
    source, result = path.with_name(f"{FOREIGN} x.npy"), path.with_name(f"{FOREIGN} y.npy")
    np.save(source, x)
    result.write_text("an older result")
    report = run("moe", path, "--layer", 1, "--input", source, "--output", result, "--precision", "exact")
    assert path.name in report
    assert row_errors(np.load(result), layer(x.astype(np.float64))).max() <= TOLERANCES["exact"]
    assert sorted(path.parent.iterdir()) == sorted([path, source, result])


def test_conformance_on_the_cpu():
    run("check", "--device", "cpu", "--small")


# lavapipe takes seconds for each pipeline, so these are few.
@pytest.mark.parametrize("cases", ["moe_layer/batches/", "residual_norm/", "cached_attention/outside/"])
def test_conformance_on_vulkan(cases):
    run("check", "--device", "vulkan", "--kernels", "baseline", "--small", "--filter", cases)


@each_device
def test_a_c_program_gets_a_whole_models_logits_from_the_library(device):
    program = PROGRAMS / "logits.exe"
    compiler = ["x86_64-w64-mingw32-gcc-posix", "-Wall", "-Werror", f"-I{ROOT}/include"]
    subprocess.check_call([*compiler, PROGRAM, PROGRAMS.parent / "lib/libgatefuse.dll.a", "-o", program])
    assert_gives_released_logits(["wine", program], device)


def test_a_quantized_model_is_saved_and_runs(tmp_path):
    path = tmp_path / f"{FOREIGN}.gguf"
    tests = ("--steps", 2, "--sequences", 2, "--depth", 0, "--prefill", 16, "--seconds", 0)
    results = json.loads(run("bench", "model", "--layers", 1, "--save", path, *tests, "--json"))
    assert [result["passed"] for result in results] == [True, True]
    path.unlink()


@pytest.mark.parametrize("folder", [FOREIGN, "/".join(["long" * 25] * 3)], ids=["foreign", "long"])
def test_paths(tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    path = write_model(tmp_path / folder / f"{FOREIGN}.gguf")
    assert_runs_a_layer(path, Layer(Model(path), 1))


def test_weights_that_lie_past_4_gib(tmp_path):
    near, far, gap = write_model(tmp_path / "near.gguf"), tmp_path / "far/far.gguf", 5 << 30
    reader = gguf.GGUFReader(near, "c")
    for tensor in reader.tensors:
        tensor.field.parts[-1][0] += gap
    far.parent.mkdir()
    with far.open("wb") as file:
        file.write(reader.data[: reader.data_offset])
        file.seek(gap, os.SEEK_CUR)
        file.write(reader.data[reader.data_offset :])
    assert_runs_a_layer(far, Layer(Model(near), 1))


def test_bad_paths_are_named(tmp_path):
    assert f"{FOREIGN}: cannot open: " in run("inspect", tmp_path / FOREIGN, code=1)
    assert "expected a file, got a folder" in run("inspect", tmp_path, code=1)
    path = write_model(tmp_path / f"{FOREIGN}.gguf")
    before = path.read_bytes()
    for output in (path, tmp_path, tmp_path / "none/y.npy"):
        assert output.name in run("moe", path, "--output", output, code=1)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    run("moe", path, "--output", "NUL")


def test_python_uses_nothing_that_windows_lacks(tmp_path):
    options = ["--platform=win32", "--config-file=", "--no-site-packages", "--ignore-missing-imports"]
    command = [sys.executable, "-m", "mypy", *options, f"--cache-dir={tmp_path}", ROOT / "python/gatefuse"]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert "source files" in report
    assert [line for line in report.splitlines() if "Module" in line and "attr-defined" in line] == []


# The extension is not built for Windows, so the packages' own __init__.py, which import it, are passed over.
TEMPLATES = """
import sys, types, unittest.mock
sys.path.append(sys.argv[2])
for name in ("gatefuse", "gatefuse.llm"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [f"{sys.argv[1]}/{name.replace('.', '/')}"]
sys.modules["gatefuse._chat_formats"] = unittest.mock.Mock()
from gatefuse.llm._template import _worker
for source in ("{{ 6 * 7 }}", "{{ 9 ** (9 ** 9) }}", "{{ 'again' }}"):
    print(_worker.ask({"source": source, "names": {}, "seconds": 0.5}))
"""


def test_a_chat_template_is_stopped_in_time():
    python = ["wine", ROOT / "build/windows-python/python.exe", "-B"]
    command = [*python, "-c", TEMPLATES, ROOT / "python", Path(jinja2.__file__).parents[1]]
    result = subprocess.run(command, input="", capture_output=True, text=True, timeout=300, check=False)
    expected = [{"text": "42"}, {"error": "it computes for longer than 0.5 s"}, {"text": "again"}]
    assert result.stdout.splitlines() == list(map(str, expected)), result.stderr
