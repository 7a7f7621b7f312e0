"""The operators on tensors: directly, as custom ops, compiled, and in CUDA graphs."""

import gguf
import numpy as np
import pytest
import torch
from calls import BY_NAME, CALLS, NAMES, assert_close, attend, weights
from torch.utils._python_dispatch import TorchDispatchMode

import gatefuse
import gatefuse.torch

each_call = pytest.mark.parametrize("call", CALLS, ids=NAMES)
# test_gradients.py has these.
WITH_GRADIENTS = {
    "linear": ("x", "residual", "bias", "bias2", "bias3", "bias4"),
    "expert_matmul": ("x",),
    "moe_experts": ("x", "weights"),
    "route": ("logits",),
}


def tensors(call, device):
    return call.convert(lambda array: torch.from_numpy(array).to(device))


def to_numpy(tensor):
    return tensor.detach().cpu().numpy()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "gatefuse":
            self.calls.append((op, arguments, options))
        return op(*arguments, **options)


def check_ops(function):
    with Recorder() as recorder:
        function()
    assert recorder.calls
    for op, arguments, options in recorder.calls:
        assert set(torch.library.opcheck(op, arguments, options).values()) == {"SUCCESS"}


@each_call
def test_tensors_in_give_tensors_out(call, torch_device):
    arguments = tensors(call, torch_device)
    call.check(arguments, getattr(gatefuse.torch, call.operator)(**arguments), to_numpy)


@each_call
def test_opcheck(call, torch_device):
    check_ops(lambda: getattr(gatefuse.torch, call.operator)(**tensors(call, torch_device)))


@each_call
def test_a_full_graph(call, torch_device):
    torch.compiler.reset()
    operator, arguments = getattr(gatefuse.torch, call.operator), tensors(call, torch_device)
    compiled = torch.compile(lambda: operator(**arguments), fullgraph=True, backend="aot_eager")
    call.check(arguments, compiled(), to_numpy)


@pytest.mark.parametrize("dynamic", [None, True])
def test_inductor_with_views_of_one_panel(torch_device, dynamic):
    w = weights("Q4_K", 768, 256)[0]
    w = gatefuse.packed(torch.from_numpy(w.data).to(torch_device), w.type)

    def attend(x, cos, sin):
        q, k, v = gatefuse.linear(x, w).view(1, -1, 3, 4, 64).unbind(2)
        gatefuse.qk_norm_rope(q, k, cos, sin)
        return gatefuse.residual_norm(x, gatefuse.attention(q, k, v).view(x.shape))

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic)
    for tokens in (5, 9):
        x, cos, sin = (torch.randn(tokens, width, device=torch_device) for width in (256, 16, 16))
        copy = x.clone()
        assert torch.equal(compiled(x, cos, sin), attend(copy, cos, sin))
        assert torch.equal(x, copy)


def test_a_layer_and_its_block(layer_file, torch_device):
    found = {
        name[10:-7]: value for name, value in gatefuse.open_gguf(layer_file).tensors.items() if name[4] == "0"
    }
    own = {
        name: gatefuse.packed(torch.tensor(w.data, device=torch_device), w.type) for name, w in found.items()
    }
    layer = gatefuse.MoE(
        *(own[name] for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")), gatefuse.Routing(3)
    )
    x, weight = torch.randn(4, 256, device=torch_device), torch.randn(256, device=torch_device)

    def both(x):
        return layer(x) + layer.block(x, weight, 1e-5, 0.5)

    check_ops(lambda: both(x.clone()))
    copy = x.clone()
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(copy))
    assert torch.equal(x, copy)


def test_fused_moe(torch_device):
    (merged, values), (down, down_values) = weights("Q4_K", 4, 512, 256), weights("Q6_K", 4, 256, 256)
    x, shares, ids = torch.randn(3, 256).half(), torch.rand(3, 2), torch.tensor([[0, 3], [2, 1], [1, 1]])
    gate, up = torch.einsum("th,tsnh->tsn", x.double(), torch.from_numpy(values)[ids]).chunk(2, dim=2)
    gated = torch.nn.functional.silu(gate) * up * shares[..., None]
    expected = torch.einsum("tsn,tshn->th", gated, torch.from_numpy(down_values)[ids])
    given = [x, torch.from_numpy(merged.data), torch.from_numpy(down.data), shares, ids]
    given = [*(tensor.to(torch_device) for tensor in given), 12, 14]
    result = torch.ops.gatefuse.fused_moe(*given, "silu")
    assert result.dtype == torch.float16
    assert_close(to_numpy(result), expected.numpy(), 4e-2)
    check_ops(lambda: gatefuse.torch.fused_moe(*given))
    assert torch.equal(
        torch.compile(gatefuse.torch.fused_moe, fullgraph=True, backend="aot_eager")(*given), result
    )
    for place, value, name in (
        (1, given[1][:, 1:], "w1"),
        (6, 12, "w2"),
        (5, 99, "w1"),
        (4, given[3], "topk_ids"),
    ):
        with pytest.raises(ValueError, match=f"^fused_moe: {name}: expected"):
            gatefuse.torch.fused_moe(*given[:place], value, *given[place + 1 :])


@each_call
@pytest.mark.parametrize("as_op", [False, True])
def test_a_gradient_is_an_error(call, as_op):
    error, words = NotImplementedError, f"gatefuse.{call.operator} has no gradient"
    if call.operator == "select_blocks":  # it gives only integers, which PyTorch itself refuses
        error, words = RuntimeError, "does not require grad"
    for name, value in call.arguments.items():
        if not isinstance(value, np.ndarray) or value.dtype != np.float32:
            continue
        if name in WITH_GRADIENTS.get(call.operator, ()):
            continue
        arguments = tensors(call, "cpu")
        arguments[name].requires_grad_()
        if as_op:
            arguments = {
                key: given.as_subclass(Subclass) if torch.is_tensor(given) else given
                for key, given in arguments.items()
            }
        with pytest.raises(error, match=words):
            result = getattr(gatefuse, call.operator)(**arguments)
            (result[-1] if isinstance(result, tuple) else result).sum().backward()
        with torch.no_grad():
            call.check(arguments, getattr(gatefuse, call.operator)(**arguments), to_numpy)


class Subclass(torch.Tensor):
    """Takes a call through the dispatcher."""


def test_no_transform_gives_a_silent_zero():
    x, w = torch.randn(2, 32), torch.randn(4, 32)
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        with pytest.raises(RuntimeError):
            transform(lambda x: gatefuse.linear(x, w))(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        gatefuse.linear(torch.autograd.forward_ad.make_dual(x, x), w)


def test_autograd_notices_a_write_to_what_it_saved():
    x = torch.randn(2, 32)
    product = x * torch.randn(32, requires_grad=True)
    gatefuse.residual_norm(x, torch.ones(2, 32), norm=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@each_call
def test_a_cuda_graph_follows_its_inputs(call, cuda):
    operator, arguments, fresh = getattr(gatefuse, call.operator), tensors(call, cuda), tensors(call, cuda)
    inputs = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    for value in inputs.values():
        value.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = operator(**arguments)
    for name, value in inputs.items():
        value.copy_(fresh[name])
    graph.replay()
    call.check(arguments, returned, to_numpy)


def test_calls_are_queued_on_the_current_stream(cuda):
    call = BY_NAME["moe_experts"]
    arguments = tensors(call, cuda)
    x = arguments["x"].clone()
    arguments["x"].zero_()
    gatefuse.moe_experts(**arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        arguments["x"].copy_(x)
        call.check(arguments, gatefuse.moe_experts(**arguments), to_numpy)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_paged_cache_of_q8_0(torch_device, compiled):
    q, k, v = torch.randn(3, 20, 2, 64)
    pools = [torch.zeros(3, 16, 2, 68, dtype=torch.uint8, device=torch_device) for _ in "kv"]
    lists = [[[2, 0]], [0] * 20, range(20), [0], [20]]
    table, slots, positions, zero, length = (
        torch.tensor(one, dtype=torch.int32, device=torch_device) for one in lists
    )

    def step(q, k, v):
        caches = [gatefuse.packed(pool, "Q8_0") for pool in pools]
        gatefuse.kv_append(*caches, k, v, slots, positions, page_table=table)
        sequence = {"query_starts": zero, "key_lengths": length, "slots": zero}
        return gatefuse.cached_attention(q, *caches, **sequence, page_table=table)

    torch.compiler.reset()
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    result = run(*(heads.to(torch_device) for heads in (q, k, v)))
    kept = [gguf.dequantize(to_numpy(pool), gguf.GGMLQuantizationType.Q8_0)[[2, 0]] for pool in pools]
    keys, values = (pages.reshape(32, 2, 64)[:20] for pages in kept)
    assert_close(keys, k.numpy(), 1e-2)
    assert_close(values, v.numpy(), 1e-2)
    assert_close(to_numpy(result), attend(q.numpy(), keys, values, 1 / 8))
