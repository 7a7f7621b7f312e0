"""The wheel GATEFUSE_WHEEL, which is installed with the extra `llm` in the Python that runs this.

`.ci/run wheel` runs it. With GATEFUSE_TEST_CUDA it also needs a GPU and PyTorch.
"""

import os
import re
import string
import subprocess
import sys
import zipfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from model_files import random_weights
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
    """A Llama of one layer, with random weights and a token for each letter."""
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    writer, size, rng = gguf.GGUFWriter(path, "llama"), 256, np.random.default_rng(1)
    keys = {"block_count": 1, "context_length": 256, "embedding_length": size, "feed_forward_length": size}
    for key, value in (keys | {"attention.head_count": 4, "attention.head_count_kv": 4}).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*string.ascii_letters, "He"])
    writer.add_token_merges(["H e"])
    writer.add_chat_template("{{ messages[0].content }}")
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name, rows in (
        {f"blk.0.{name}": size for name in matrices} | {"token_embd": 53, "output": 53}
    ).items():
        weights = random_weights(rng, "Q4_K", (rows, size), size**-0.5)
        writer.add_tensor(f"{name}.weight", weights, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_it_is_small_and_for_all_newer_pythons():
    assert WHEEL.name.endswith("-cp312-abi3-manylinux_2_28_x86_64.whl")
    assert WHEEL.stat().st_size < 100e6


def test_the_kernels_are_in_it_once():
    with zipfile.ZipFile(WHEEL) as archive:
        for mark in (b".nv_fatbin\0", b"GLSL.std.450", b"GATEFUSE_CPU_LEVEL"):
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
        entries = output("readelf", "-d", prefix / path)
        assert not re.search(r"PATH.*[\[:]/", entries)
        for name in re.findall(r"NEEDED.*\[(.*)\]", entries):
            assert re.match(r"(lib(c|m|dl|rt|pthread|gcc_s|gatefuse-core)|ld-linux-x86-64)\.so", name)
        symbols = output("nm", "-D", "--defined-only", "--just-symbols", prefix / path).split()
        assert [name for name in symbols if not re.match(own, name)] == []


def test_errors_cross_from_the_core(tmp_path):
    import gatefuse

    with pytest.raises(ValueError, match="GGUF"):
        gatefuse.open_gguf(PROGRAM)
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
    options = ("--temperature", 0, "--max-tokens", 4, "--context", 256, "--precision", "exact")
    return output(SCRIPTS / "gatefuse-llm", "run", model, "World", *options, env=NO_GPU)


def test_it_answers_without_a_gpu(model):
    assert (
        output(sys.executable, "-c", "import gatefuse; print(gatefuse.devices()[0])", env=NO_GPU) == "cpu\n"
    )
    assert re.fullmatch("[A-Za-z]{4,8}\n", answer_on_the_cpu(model))


@pytest.mark.skipif("GATEFUSE_TEST_CUDA" not in os.environ, reason="needs a GPU and PyTorch")
def test_it_answers_on_cuda_and_vulkan_beside_pytorch(model):
    import torch

    import gatefuse.llm

    ones = torch.ones(64, 64, device="cuda")
    expected = answer_on_the_cpu(model)
    for device in ("cuda", "vulkan"):
        loaded = gatefuse.llm.Model(model, device=device, context=256, precision="exact")
        assert f"{loaded.generate('World', temperature=0, max_tokens=4)}\n" == expected
        assert torch.equal(gatefuse.linear(ones, ones, precision="exact"), ones @ ones)
