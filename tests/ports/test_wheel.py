"""The wheel GATEFUSE_WHEEL, which is installed with the extra `llm` in the Python that runs this.

`.ci/run wheel` runs it. With GATEFUSE_TEST_CUDA it also needs a GPU and PyTorch.
"""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from released_logits import PROGRAM, assert_gives_released_logits

WHEEL = Path(os.environ["GATEFUSE_WHEEL"])
SCRIPTS = Path(sys.executable).parent
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "VK_ICD_FILENAMES": os.devnull}


def output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, stdin=subprocess.DEVNULL, **options)


@pytest.fixture(scope="module")
def prefix():
    return Path(output(sys.executable, "-m", "gatefuse", "--prefix").strip())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    shape = ("--shape", "qwen3-30b-a3b", "--layers", 1, "--save", path, "--device", "cpu")
    tests = ("--steps", 1, "--sequences", 1, "--depth", 0, "--prefill", 0, "--seconds", 0)
    output(SCRIPTS / "gatefuse", "bench", "model", *shape, *tests)
    yield path
    path.unlink()


def test_it_is_small_and_for_all_newer_pythons():
    assert WHEEL.name.endswith("-cp312-abi3-manylinux_2_28_x86_64.whl")
    assert WHEEL.stat().st_size < 100e6


def test_the_kernels_are_in_it_once():
    with zipfile.ZipFile(WHEEL) as archive:
        for mark in (b".nv_fatbin\0", b"GLSL.std.450", b"avx-vnni"):
            holders = [name for name in archive.namelist() if "." not in name[-4:] or name.endswith(".so")]
            assert [name for name in holders if mark in archive.read(name)] == [
                "gatefuse/lib/libgatefuse-core.so"
            ]


def test_it_needs_only_the_c_library_and_exports_only_its_own(prefix):
    for path, own in {
        "lib/libgatefuse-core.so": "_Z.*8gatefuse",
        "lib/libgatefuse.so": "gf_",
        "_native.abi3.so": "PyInit|_Z.*(8gatefuse|8nanobind|St|__gnu_cxx)",
    }.items():
        for name in re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d", prefix / path)):
            assert re.match(r"(lib(c|m|dl|rt|pthread|gcc_s|gatefuse-core)|ld-linux-x86-64)\.so", name)
        symbols = output("nm", "-D", "--defined-only", "--just-symbols", prefix / path).split()
        assert [name for name in symbols if not re.match(own, name)] == []


def test_errors_cross_from_the_core(tmp_path):
    import gatefuse

    with pytest.raises(OSError, match="cannot open"):
        gatefuse.open_gguf(tmp_path / "none.gguf")
    result = subprocess.run([SCRIPTS / "gatefuse", "inspect", tmp_path], capture_output=True, text=True)
    assert (result.returncode, "got a folder" in result.stderr) == (1, True)


def test_cmake_finds_the_library(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(user C)
        find_package(gatefuse 0.1 REQUIRED)
        add_executable(logits {PROGRAM})
        target_link_libraries(logits gatefuse::gatefuse)
    """)
    output("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path / "build")
    for device in ("cpu", "vulkan", *["cuda"] * ("GATEFUSE_TEST_CUDA" in os.environ)):
        assert_gives_released_logits([tmp_path / "build/logits"], device)


def answer_on_the_cpu(model):
    options = ("--raw", "--temperature", 0, "--max-tokens", 4, "--context", 256, "--precision", "exact")
    return output(SCRIPTS / "gatefuse-llm", "run", model, "Hello", *options, env=NO_GPU)


def test_it_answers_without_a_gpu(model):
    assert (
        output(sys.executable, "-c", "import gatefuse; print(gatefuse.devices()[0])", env=NO_GPU) == "cpu\n"
    )
    assert answer_on_the_cpu(model).strip()


@pytest.mark.skipif("GATEFUSE_TEST_CUDA" not in os.environ, reason="needs a GPU and PyTorch")
def test_it_answers_on_cuda_and_vulkan_beside_pytorch(model):
    import torch

    import gatefuse.llm

    ones = torch.ones(64, 64, device="cuda")
    expected = answer_on_the_cpu(model)
    for device in ("cuda", "vulkan"):
        loaded = gatefuse.llm.Model(model, device=device, context=256, precision="exact")
        assert f"{loaded.generate('Hello', raw=True, temperature=0, max_tokens=4)}\n" == expected
        assert torch.equal(gatefuse.linear(ones, ones, precision="exact"), ones @ ones)
