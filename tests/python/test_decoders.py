"""Every decoder against the package `gguf` on random bytes, through the C API of the shared library."""

import ctypes as c
import os

import gguf
import numpy as np
import pytest
from conftest import without_device

Type = gguf.GGMLQuantizationType
PROMISED = {"F32", "F16", "BF16", "Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q8_0", "MXFP4"}
PROMISED |= {"Q4_0", "Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"}
PROMISED |= {"IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "NVFP4"}
# PyPI's release lacks these, so `.ci/run peers` runs this file again with llama.cpp's own copy.
if "GATEFUSE_LLAMA" in os.environ:
    PROMISED |= {"Q1_0", "Q2_0", "F8_E4M3"}
GF_UNSUPPORTED = 2
GF_OP_DEQUANTIZE = 1


def structure(**fields):
    return type("Structure", (c.Structure,), {"_fields_": list(fields.items())})


Tensor = structure(
    data=c.c_void_p, type=c.c_int32, rank=c.c_int32, shape=c.c_int64 * 4, strides=c.c_int64 * 4
)
Dequantize = structure(size=c.c_uint32, kind=c.c_int32, weight=Tensor, out=Tensor)
Options = structure(size=c.c_uint32, threads=c.c_int32, kernel_set=c.c_char_p)
Plan = structure(size=c.c_uint64, workspace_bytes=c.c_size_t, kernel=c.c_char_p)
Execution = structure(size=c.c_uint64, stream=c.c_void_p, workspace=c.c_void_p, workspace_bytes=c.c_size_t)


class Device:
    def __init__(self, library, name, kernel_set):
        self.library = library
        self.handle = c.c_void_p()
        options = Options(c.sizeof(Options), 0, kernel_set)
        self.check(library.gf_device_open(name.encode(), c.byref(options), c.byref(self.handle)))

    def check(self, status):
        assert status == 0, self.library.gf_last_error()

    def allocate(self, size):
        memory = c.c_void_p()
        self.check(self.library.gf_memory_allocate(self.handle, c.c_size_t(size), c.byref(memory)))
        return memory

    def dequantize(self, packed, kind, shape):
        """None if the device has no decoder for the type."""
        out = np.empty(shape, np.float32)
        source, result = self.allocate(packed.nbytes), self.allocate(out.nbytes)
        weight = Tensor(source, kind, len(shape), shape)
        call = Dequantize(
            c.sizeof(Dequantize), GF_OP_DEQUANTIZE, weight, Tensor(result, Type.F32, len(shape), shape)
        )
        plan = Plan(c.sizeof(Plan))
        status = self.library.gf_query(self.handle, c.byref(call), c.byref(plan))
        if status == GF_UNSUPPORTED:
            return None
        self.check(status)
        execution = Execution(
            c.sizeof(Execution), None, self.allocate(plan.workspace_bytes), plan.workspace_bytes
        )
        self.check(
            self.library.gf_memory_upload(self.handle, source, packed.ctypes, c.c_size_t(packed.nbytes), None)
        )
        self.check(self.library.gf_run(self.handle, c.byref(call), c.byref(execution)))
        self.check(
            self.library.gf_memory_download(self.handle, out.ctypes, result, c.c_size_t(out.nbytes), None)
        )
        return out


@pytest.fixture(scope="module")
def library(library_path):
    library = c.CDLL(library_path)
    library.gf_last_error.restype = library.gf_type_name.restype = c.c_char_p
    library.gf_row_bytes.restype = c.c_int64
    return library


@pytest.fixture(
    params=[("reference", None), ("cpu", None), ("cpu", b"portable"), ("cuda", None), ("vulkan", None)],
    ids=["reference", "cpu", "portable", "cuda", "vulkan"],
)
def opened(request, library):
    names, count = c.POINTER(c.c_char_p)(), c.c_size_t()
    assert library.gf_device_list(c.byref(names), c.byref(count)) == 0
    if request.param[0] not in {name.decode().split(":")[0] for name in names[: count.value]}:
        without_device(request.param[0])
    device = Device(library, *request.param)
    yield device
    library.gf_device_close(device.handle)


def test_decoders(opened):
    decoded = set()
    for kind in [Type.F32, Type.F16, *gguf.quants._type_traits]:
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = 7 if block_values > 1 else 333
        packed = np.random.default_rng(kind).integers(0, 256, (3, 200, blocks * block_bytes), dtype=np.uint8)
        actual = opened.dequantize(packed, kind, (3, 200, blocks * block_values))
        if actual is None:
            continue
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(packed, kind).reshape(-1, block_values).astype(np.float64)
        actual = actual.reshape(expected.shape)
        # Random scales include NaN and the infinities, which may spoil their block in more than one way.
        finite = np.isfinite(expected).all(axis=1)
        assert finite.mean() > 0.9
        assert not np.isfinite(actual[~finite]).all(axis=1).any(), kind.name
        sizes = np.abs(expected[finite]).max(axis=1, keepdims=True)
        assert (np.abs(actual[finite] - expected[finite]) <= 1e-6 * sizes).all(), kind.name
        decoded.add(kind.name)
    assert decoded >= PROMISED


@pytest.mark.parametrize("kind", [kind for kind in Type if kind != Type.Q8_1], ids=lambda kind: kind.name)
def test_type_table(library, kind):
    """Q8_1 is left out: no file holds it, and PyPI's size for it dates from when its scales were f32."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    assert library.gf_type_name(kind.value) == kind.name.encode()
    assert library.gf_row_bytes(kind.value, c.c_int64(3 * block_values)) == 3 * block_bytes
