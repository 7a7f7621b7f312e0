"""Which CUDA compiler a build takes, among programs that only print their versions."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FETCHED = "build/nvcc/lib/python3/site-packages/nvidia/cu13"


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_nvcc(path, release):
    return write_program(path, f"echo 'Cuda compilation tools, release {release}, V{release}.1'")


def run(*command, **variables):
    """The exit code, and all that was printed with its lines joined."""
    environment = {name: value for name, value in os.environ.items() if "CUDA" not in name} | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return result.returncode, " ".join((result.stdout + result.stderr).split())


@pytest.fixture
def configure(tmp_path):
    """Runs scripts/configure on a machine with a GPU, where CMake prints its arguments."""
    for name in ("scripts/configure", "scripts/find-nvcc", "cmake/nvcc.cmake"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    write_program(tmp_path / "bin/nvidia-smi", "echo 9.0")
    write_program(tmp_path / "bin/cmake", 'echo "cmake with $CUDACXX $*"')
    newest = write_nvcc(tmp_path / "newest", "13.0")
    fetch = f"mkdir -p {FETCHED}/bin {FETCHED}/lib && cp '{newest}' {FETCHED}/bin/nvcc"
    write_program(tmp_path / "scripts/python-tools", fetch)

    def configured(choice, release):
        write_nvcc(tmp_path / "bin/nvcc", release)
        path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        code, text = run(tmp_path / "scripts/configure", choice, PATH=path, CUDA_HOME=str(tmp_path))
        assert code == 0, text
        return text

    return configured


@pytest.mark.parametrize("release", ["12.4", "12.10", "13.0"])
def test_a_new_compiler_is_taken(configure, tmp_path, release):
    assert f"with {tmp_path}/bin/nvcc --log-level=NOTICE -DGATEFUSE_CUDA=ON" in configure("auto", release)


@pytest.mark.parametrize("release", ["11.8", "12.0", "12.3"])
def test_an_old_compiler_is_left_out_or_replaced(configure, release):
    text = configure("auto", release)
    assert "-DGATEFUSE_CUDA=OFF" in text
    assert "no nvcc 12.4 or newer" in text
    assert f"{FETCHED}/bin/nvcc --log-level=NOTICE -DGATEFUSE_CUDA=ON" in configure("ON", release)


def test_cmake_refuses_an_old_compiler(tmp_path):
    nvcc = write_nvcc(tmp_path / "nvcc", "12.0")
    code, text = run("cmake", "-S", ROOT, "-B", tmp_path / "build", "-DGATEFUSE_CUDA=ON", CUDACXX=str(nvcc))
    assert code != 0
    assert "is release 12.0, and the CUDA back end needs 12.4 or newer" in text


def test_pip_goes_on_without_an_old_compiler(tmp_path):
    nvcc = write_nvcc(tmp_path / "nvcc", "12.0")
    options = ("-DSKBUILD=2", "-DGATEFUSE_PYTHON=OFF", "-DGATEFUSE_VULKAN=OFF")
    code, text = run("cmake", "-S", ROOT, "-B", tmp_path / "build", *options, CUDACXX=str(nvcc))
    assert code == 0, text
    assert "Building without CUDA" in text
    assert "is release 12.0" in text
    assert "GATEFUSE_CUDA:BOOL=OFF" in (tmp_path / "build/CMakeCache.txt").read_text()


@pytest.mark.parametrize(
    ("gpus", "told", "expected"),
    [
        ("9.0", {}, "90a-real"),
        ("8.6 7.5 8.9 8.6", {}, "86-real;89-real"),
        ("12.0", {}, "90-virtual"),
        ("7.5", {}, ""),
        ("", {}, ""),
        ("9.0", {"CUDAARCHS": "80"}, ""),  # which CMake reads itself
    ],
)
def test_pip_compiles_for_the_gpus_present(tmp_path, gpus, told, expected):
    write_program(tmp_path / "bin/nvidia-smi", f"printf '%s\\n' {gpus}")
    nvcc = write_program(tmp_path / "nvcc", "printf 'sm_%s\\n' 75 80 86 89 90")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(probe NONE)
        set(GATEFUSE_CUDA OFF)
        foreach(library CLI11::CLI11 fmt::fmt-header-only nlohmann_json::nlohmann_json)
          add_library(${{library}} INTERFACE IMPORTED)
        endforeach()
        macro(find_package)
        endmacro()
        include({ROOT}/cmake/nvcc.cmake)
        include({ROOT}/cmake/wheel.cmake)
        message("<${{CMAKE_CUDA_ARCHITECTURES}}>")
    """)
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    code, text = run("cmake", "-S", tmp_path, "-B", tmp_path / "build", PATH=path, CUDACXX=str(nvcc), **told)
    assert code == 0, text
    assert f"<{expected}>" in text


def test_a_mac_gets_what_it_lacks_from_homebrew(tmp_path):
    tools = tmp_path / "bin"
    write_program(tools / "uname", "echo Darwin")
    write_program(tools / "brew", f'[ "$1" = --prefix ] && echo /brew || echo "$*" >{tmp_path}/asked')
    # Of all headers it finds only fmt's, and only in Homebrew's folder.
    write_program(
        tools / "c++", 'read -r line; case "$* $line" in *-I/brew/include*fmt/*) ;; *) exit 1; esac'
    )
    write_program(tools / "cmake", "")
    (tools / "bash").symlink_to(shutil.which("bash"))
    command = (ROOT / "scripts/require", "build", "vulkan")
    wanted = "install ninja cli11 nlohmann-json shaderc vulkan-headers vulkan-loader molten-vk"

    code, text = run(*command, PATH=str(tools), CXX="c++", GLSLC="", INSTALL="no")
    assert (code, (tmp_path / "asked").exists()) == (1, False)
    assert text.endswith(f"brew {wanted}")
    assert run(*command, PATH=str(tools), CXX="c++", GLSLC="", INSTALL="")[0] == 0
    assert (tmp_path / "asked").read_text() == f"{wanted}\n"
