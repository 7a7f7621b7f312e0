"""A bad argument raises a ValueError that names it, and nothing is written."""

import re

import numpy as np
import pytest
import torch
from calls import BY_NAME, CALLS, NAMES, floats
from hypothesis import given, settings
from hypothesis import strategies as st

import gatefuse

each_call = pytest.mark.parametrize("call", CALLS, ids=NAMES)


def read_only(array):
    array.flags.writeable = False
    return array


def with_gaps(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def misaligned(array):
    return np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)


SPOILERS = {
    "float64": lambda array: array.astype(np.float64),
    "bool": lambda array: array.astype(bool),
    "bytes": lambda array: array.astype(np.uint8),
    "objects": lambda array: array.astype(object),
    "dates": lambda array: np.zeros(array.shape, "datetime64[s]"),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "list": lambda array: array.tolist(),
    "text": lambda array: "text",
    "scalar": lambda array: array.flat[0],
    "five axes": lambda array: array.reshape((1,) * (5 - array.ndim) + array.shape),
    "gaps": with_gaps,
    "misaligned": misaligned,
    "sparse tensor": lambda array: torch.from_numpy(array).to_sparse(),
    "meta tensor": lambda array: torch.from_numpy(array).to("meta"),
}


def refused(call, arguments, name, **options):
    with pytest.raises(ValueError, match=f"^{call.operator}: {name}: expected "):
        getattr(gatefuse, call.operator)(**arguments, **options)


def array_names(call):
    return [name for name, value in call.arguments.items() if isinstance(value, np.ndarray)]


@each_call
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_wrong_type_or_layout_is_named(call, spoiler):
    names = array_names(call)
    for name in names:
        arguments = call.convert(np.asarray)
        # A single value has no gaps.
        if spoiler == "gaps" and (name in ("cos", "sin") or arguments[name].size == 1):
            continue
        if spoiler == "meta tensor" and name == first(call):
            continue
        refused(call, arguments | {name: SPOILERS[spoiler](arguments[name])}, name)
        for other in names:
            np.testing.assert_array_equal(arguments[other], call.arguments[other])


def first(call):
    return "k" if call.operator == "kv_append" else array_names(call)[0]


@each_call
def test_a_wrong_shape_or_option_is_named(call):
    for name, value in call.arguments.items():
        if isinstance(value, gatefuse.Packed):
            spoiled = value.data  # without its type
        elif isinstance(value, np.ndarray):
            spoiled = value.reshape(-1) if value.ndim > 1 else value.reshape(1, 1, -1)
        else:
            spoiled = [value]
        refused(call, call.convert(np.asarray) | {name: spoiled}, name)


@each_call
def test_a_read_only_array_is_refused_only_where_it_is_written(call):
    for name in call.changed:
        arguments = call.convert(np.asarray)
        refused(call, arguments | {name: read_only(arguments[name])}, name)
    arguments = call.convert(read_only) | {name: call.arguments[name].copy() for name in call.changed}
    call.check(arguments, getattr(gatefuse, call.operator)(**arguments))


@each_call
def test_an_array_on_another_device_is_named(call, gpu):
    for name in array_names(call):
        arguments = call.convert(np.asarray)
        arguments[name] = gatefuse.to_device(arguments[name], gpu)
        refused(call, arguments, name, device="cpu")
        if name != first(call):
            refused(call, arguments, name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out", {"out": read_only(floats(5, 288)), "out_dtype": None}),
        ("out", {"out": floats(4, 288), "out_dtype": None}),
        ("out", {"out": floats(5, 288)}),
        ("out_dtype", {"out_dtype": np.int32}),
        ("precision", {"precision": "best"}),
        ("x", {"x": None}),
        ("x", {"x": floats(5, 255)}),
        ("w", {"w": floats(256)}),
    ],
)
def test_other_mistakes(name, options):
    refused(BY_NAME["linear"], BY_NAME["linear"].arguments | options, name)


def test_an_output_that_overlaps_an_input_is_refused(device):
    x = floats(4, 256)
    with pytest.raises(ValueError, match=r"out: .* overlaps x"):
        gatefuse.linear(x, floats(256, 256), out=x, device=device)


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (np.zeros((2, 144), np.uint8), "Q4", "type: "),
        (np.zeros((2, 144), np.uint8), None, "type: "),
        (np.zeros((2, 145), np.uint8), "Q4_K", "data: .*144 bytes, got 145"),
        (np.zeros((2, 144), np.float32), "Q4_K", "data: expected uint8"),
        ([1, 2], "Q4_K", "data: expected an array"),
    ],
)
def test_packed_checks_its_arguments(data, kind, message):
    with pytest.raises(ValueError, match=f"^packed: {message}"):
        gatefuse.packed(data, kind)


def test_a_format_with_no_kernel_is_unsupported():
    with pytest.raises(gatefuse.UnsupportedError, match=r"^dequantize: w: .*got Q8_K"):
        gatefuse.dequantize(gatefuse.packed(np.zeros((2, 292), np.uint8), "Q8_K"))


@pytest.mark.parametrize("name", ["gpu", "cpu:x", "cpu:1", 3])
def test_an_unknown_device(name):
    with pytest.raises(ValueError, match=r"^device"):
        gatefuse.residual_norm(floats(1, 8), device=name)


def test_a_result_too_large_for_memory():
    x = np.broadcast_to(floats(1, 8), (2**26, 8))
    for array in (x, memoryview(x)):
        with pytest.raises(MemoryError):
            gatefuse.linear(array, np.broadcast_to(floats(1, 8), (2**24, 8)))


@st.composite
def views(draw, like):
    """Arrays near the right one: of other sizes and types, with axes reversed, spread out or repeated."""
    shape = [draw(st.sampled_from([size, size, size, 0, 1, size + 1])) for size in like.shape]
    dtype = draw(st.sampled_from([like.dtype, like.dtype, "float16", "int32", "int64", "uint8"]))
    steps = [draw(st.sampled_from([1, 1, -1, 2, 0])) for _ in shape]
    whole = [size * abs(step) if step else 1 for size, step in zip(shape, steps, strict=True)]
    noise = np.random.default_rng(0).bytes(int(np.prod(whole)) * np.dtype(dtype).itemsize)
    array = np.frombuffer(bytearray(noise), dtype).reshape(whole)
    array = array[tuple(slice(None, None, step or 1) for step in steps)]
    array = np.lib.stride_tricks.as_strided(
        array, shape, [s * bool(t) for s, t in zip(array.strides, steps, strict=True)]
    )
    return torch.from_numpy(array) if min(array.strides) >= 0 and draw(st.booleans()) else array


ANYTHING = st.one_of(
    st.none(), st.booleans(), st.integers(), st.integers(-2, 70), st.floats(), st.text(max_size=3)
)


@each_call
@settings(max_examples=60)
@given(data=st.data())
def test_any_arguments_give_a_result_or_a_named_error(call, data):
    arguments = call.convert(np.asarray)
    for name in data.draw(st.lists(st.sampled_from(list(arguments)), min_size=1, max_size=2, unique=True)):
        value = arguments[name]
        if isinstance(value, gatefuse.Packed):
            arguments[name].data = data.draw(views(value.data))
        else:
            arguments[name] = data.draw(
                views(value) | ANYTHING if isinstance(value, np.ndarray) else ANYTHING
            )
    try:
        getattr(gatefuse, call.operator)(**arguments)
    except ValueError as error:
        named = re.match(rf"{call.operator}: (\w+): ", str(error))
        assert named, error
        assert named[1] in (*arguments, "y")
