"""Every operator, on each kind of array and each device."""

import inspect
import sys
import types

import ml_dtypes
import numpy as np
import pytest
from calls import BY_NAME, CALLS, NAMES, assert_close, floats, rms

import gatefuse
from gatefuse import _native

each_call = pytest.mark.parametrize("call", CALLS, ids=NAMES)


def results_of(returned):
    return [] if returned is None else returned if isinstance(returned, tuple) else [returned]


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=lambda result: Legacy(np.from_dlpack(Legacy(result)).copy()))


def test_every_operator_has_a_call():
    functions = {name for name in gatefuse.__all__ if inspect.isfunction(getattr(gatefuse, name))}
    assert functions - {"devices", "open_gguf", "packed", "set_threads", "to_device"} == set(NAMES)


@pytest.mark.parametrize("name", sorted(set(_native.OPERATORS) - {"moe_layer"}))
def test_a_function_has_the_listed_fields_with_their_defaults(name):
    listed = {"device": None}
    for field, _, kind, required, _, default in _native.describe_fields(name):
        if kind != "result":
            listed[field] = inspect.Parameter.empty if required else default
        elif field == "out":
            listed |= {"out": None, "out_dtype": None}
    listed |= {
        "residual_norm": {"norm": True},
        "qk_norm_rope": dict.fromkeys(("cos", "sin"), inspect.Parameter.empty),
        "split_qkv": dict.fromkeys(("q_width", "k_width", "v_width"), inspect.Parameter.empty),
    }.get(name, {})
    parameters = inspect.signature(getattr(gatefuse, name)).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    rounded = {key: float(np.float32(value)) for key, value in defaults.items() if type(value) is float}
    assert defaults | rounded == listed


def test_the_layer_has_the_listed_fields():
    offered = {"shared_gate", "shared_up", "shared_down"}  # as one tuple
    for function in (gatefuse.MoE, gatefuse.Routing, gatefuse.MoE.__call__, gatefuse.MoE.block):
        offered |= set(inspect.signature(function).parameters)
    assert {field[0] for field in _native.describe_fields("moe_layer")} - offered == {
        "chosen_ids",
        "chosen_weights",
    }


def test_a_call_that_does_not_fit_the_signature_is_a_type_error():
    x = floats(2, 8)
    for values, options in (
        ((x,), {}),
        ((x, x), {"bais": x}),
        ((x, x), {"x": x}),
        ((x, x, None, "exact"), {}),
    ):
        with pytest.raises(TypeError, match=r"^linear\(\)"):
            gatefuse.linear(*values, **options)


@each_call
@pytest.mark.parametrize("name", [None, "reference"])
def test_numpy_in_gives_numpy_out(call, name):
    arguments = call.convert(np.asarray)
    returned = getattr(gatefuse, call.operator)(**arguments, device=name)
    call.check(arguments, returned)
    assert all(type(result) is np.ndarray for result in results_of(returned))


@each_call
@pytest.mark.parametrize(("library", "result_type"), [(Foreign, gatefuse.Array), (Legacy, Legacy)])
def test_any_dlpack_array_is_used_in_place(call, library, result_type):
    arguments = call.convert(library)
    returned = getattr(gatefuse, call.operator)(**arguments)
    call.check(arguments, returned, np.from_dlpack)
    assert all(type(result) is result_type for result in results_of(returned))


@each_call
def test_host_arrays_are_copied_in_and_out(call, gpu):
    arguments = call.convert(np.asarray)
    call.check(arguments, getattr(gatefuse, call.operator)(**arguments, device=gpu))


@each_call
def test_arrays_stay_on_their_device(call, device):
    arguments = call.convert(lambda array: gatefuse.to_device(array, device))
    returned = getattr(gatefuse, call.operator)(**arguments)
    call.check(arguments, returned)
    assert all(result.device.startswith(device) for result in results_of(returned))


@each_call
def test_cupy_in_gives_cupy_out(call, cuda):
    cupy = pytest.importorskip("cupy")
    arguments = call.convert(cupy.asarray)
    returned = getattr(gatefuse, call.operator)(**arguments)
    call.check(arguments, returned, cupy.asnumpy)
    assert all(type(result) is cupy.ndarray for result in results_of(returned))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_result_has_the_input_type_unless_another_is_named(dtype, device):
    x, w = floats(3, 256).astype(dtype), floats(256, 256)
    result = gatefuse.linear(x, w, precision="exact", device=device)
    assert result.dtype == dtype
    assert_close(result, x.astype(float) @ w.T, 6e-3)
    assert gatefuse.linear(floats(3, 256), w, out_dtype=dtype, device=device).dtype == dtype


def test_bfloat16_without_ml_dtypes_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(gatefuse.UnsupportedError, match="pip install ml_dtypes"):
        gatefuse.residual_norm(floats(1, 8), out_dtype="bfloat16")


def test_out_is_written_and_its_gaps_are_not(device):
    x, panel = floats(4, 256), np.full((4, 3, 256), 7, np.float32)
    out = panel[::-1, 1]
    assert gatefuse.residual_norm(x, out=out, device=device) is out
    assert_close(out, rms(x, 1e-6), 1e-5)
    assert (panel[:, [0, 2]] == 7).all()


@pytest.mark.parametrize("placed", [False, True])
def test_views_of_one_panel_and_one_table(device, placed):
    panel, angles = floats(3, 2, 3, 64), floats(3, 16)
    table = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    expected = panel.copy()
    turned = (panel[:, :, :2, :16] + 1j * panel[:, :, :2, 16:32]) * np.exp(1j * angles)[:, None, None]
    expected[:, :, :2, :16], expected[:, :, :2, 16:32] = turned.real, turned.imag
    if placed:
        panel, table = gatefuse.to_device(panel, device), gatefuse.to_device(table, device)
    gatefuse.qk_norm_rope(
        panel[:, :, 0], panel[:, :, 1], table[..., 0], table[..., 1], norm=False, device=device
    )
    assert_close(np.asarray(panel), expected, 1e-5)


def test_a_zero_option_is_zero_and_not_the_default():
    tiny = np.full((1, 8), 1e-6, np.float32)
    np.testing.assert_allclose(gatefuse.residual_norm(tiny, eps=0), 1, rtol=1e-5)
    assert not gatefuse.residual_norm(tiny, out_scale=0).any()
    assert not gatefuse.route(floats(2, 4), 2, scale=0)[1].any()


def test_no_tokens(device):
    arguments = BY_NAME["moe_experts"].convert(np.asarray)
    arguments |= {name: arguments[name][:0] for name in ("x", "ids", "weights")}
    assert gatefuse.moe_experts(**arguments, device=device).shape == (0, 256)


def test_the_precisions_differ_on_the_cpu():
    arguments = BY_NAME["linear"].arguments
    fast, exact = (gatefuse.linear(**arguments | {"precision": name}) for name in ("fast", "exact"))
    assert (fast != exact).any()
    assert_close(fast, exact.astype(float), 1.5e-2)


def test_packed_weights_are_views():
    w = BY_NAME["expert_matmul"].arguments["w"]
    part = w[2:4, 32:]
    assert (w.type, w.shape, part.shape, w[1].shape) == ("Q4_K", (6, 288, 256), (2, 256, 256), (288, 256))
    assert np.shares_memory(part.data, w.data)
    assert gatefuse.packed(w.data, 12).type == gatefuse.packed(w.data, "q4_k").type == "Q4_K"
    np.testing.assert_array_equal(gatefuse.dequantize(part), gatefuse.dequantize(w)[2:4, 32:])
    with pytest.raises(IndexError, match="row cannot be cut"):
        w[:, :, :144]


@pytest.mark.parametrize(
    "key",
    [1, -1, slice(None, None, -1), (..., 2), (1, ..., slice(1, 9, 3)), (slice(2, 2), 0), (0, slice(9, 99))],
)
def test_an_array_is_indexed_like_numpy(device, key):
    values = floats(3, 4, 10)
    np.testing.assert_array_equal(gatefuse.to_device(values, device)[key].numpy(), values[key], strict=True)


def test_an_array_is_reshaped_and_refuses_what_it_cannot_view(device):
    values = floats(4, 6)
    array = gatefuse.to_device(values.T, device)
    np.testing.assert_array_equal(array.reshape(2, -1, 3), values.T.reshape(2, -1, 3))
    for bad in (lambda: array[6], lambda: array[0, 0, 0]):
        with pytest.raises(IndexError):
            bad()
    for bad in (lambda: array.reshape(5, -1), lambda: array[:, :2].reshape(-1), lambda: array[0, 0]):
        with pytest.raises(ValueError):
            bad()


def test_the_thread_count_does_not_change_the_bits():
    arguments = BY_NAME["moe_experts"].arguments
    results = []
    for threads in (1, 3, 0):
        gatefuse.set_threads(threads)
        results.append(gatefuse.moe_experts(**arguments).tobytes())
    assert len(set(results)) == 1
