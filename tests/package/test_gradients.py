"""The operators' gradients, against PyTorch's own on the decoded weights."""

import numpy as np
import pytest
import torch
from calls import assert_close, weights
from test_models import LargestFloats
from torch.nn import functional

import gatefuse

T, H, F, E, K = 7, 256, 288, 5, 2
IDS = [[0, 4], [2, 2], [-1, 3], [1, E], [3, 0], [4, 1], [0, 1]]
ACTIVATIONS = {
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "situ": lambda gate, up: 2 * (gate / 2).tanh() * gate.sigmoid() * 3 * (up / 3).tanh(),
    "swiglu_clamped": lambda gate, up: (
        gate.clamp(max=50) * (1.2 * gate.clamp(max=50)).sigmoid() * (up.clamp(-50, 50) + 1)
    ),
    "geglu": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "glu": lambda gate, up: gate.sigmoid() * up,
    "bilinear": lambda gate, up: gate * up,
}
each_way = pytest.mark.parametrize("compiled", [False, True])


def both(device, name, *shape):
    packed, values = weights(name, *shape)
    data = torch.from_numpy(packed.data).to(device)
    return gatefuse.packed(data, name), torch.from_numpy(values).float().to(device)


def assert_same_gradients(ours, theirs, inputs, compiled=False, tolerance=4e-3):
    if compiled:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    inputs = [tensor.requires_grad_() for tensor in inputs]
    results = ours(*inputs), theirs(*(tensor.float() for tensor in inputs))
    of_result = torch.randn_like(results[0])
    found = [(result, *torch.autograd.grad(result, inputs, of_result.to(result.dtype))) for result in results]
    for actual, expected in zip(*found, strict=True):
        # A few routing weights make no row, so they count as one.
        shape = (1, -1) if actual.shape[-1] < 32 else actual.shape
        assert_close(
            *(one.detach().float().cpu().numpy().reshape(shape) for one in (actual, expected)), tolerance
        )


@each_way
def test_linear_with_a_norm_and_a_second_matrix(torch_device, compiled):
    (first, firsts), (second, seconds) = both(torch_device, "Q4_K", F, H), both(torch_device, "Q8_0", 40, H)
    norm, scale = torch.rand(H, device=torch_device) + 0.5, torch.tensor([0.5], device=torch_device)

    def ours(x, bias):
        return gatefuse.linear(
            x, first, bias, w2=second, weight_scale2=scale, norm_weight=norm, precision="exact"
        )

    def theirs(x, bias):
        x = functional.rms_norm(x, (H,), norm, 1e-6)
        return torch.cat([x @ firsts.T + bias, x @ seconds.T / 2], dim=1)

    inputs = [torch.randn(shape, device=torch_device) for shape in ((T, H), (F,))]
    assert_same_gradients(ours, theirs, inputs, compiled)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 1e-2)])
def test_linear_with_a_residual(torch_device, dtype, tolerance):
    w, values = both(torch_device, "Q6_K", F, H)
    assert_same_gradients(
        lambda x, rest: gatefuse.linear(x, w, residual=rest, residual_scale=0.25, precision="exact"),
        lambda x, rest: rest + x @ values.T / 4,
        [torch.randn(T, width, device=torch_device, dtype=dtype) for width in (H, F)],
        tolerance=tolerance,
    )


def slots(x, values, ids, bias=None):
    filled = (ids >= 0) & (ids < len(values))
    own = ids.clamp(0, len(values) - 1)
    products = (values[own] @ (x if x.dim() == 3 else x[:, None])[..., None])[..., 0]
    return (products if bias is None else products + bias[own]) * filled[..., None]


@pytest.mark.parametrize("shape", [(T, H), (T, K, H)])
def test_expert_matmul(torch_device, shape):
    (w, values), ids = both(torch_device, "Q4_K", E, F, H), torch.tensor(IDS, device=torch_device)
    scales = torch.rand(E, device=torch_device) + 0.5
    assert_same_gradients(
        lambda x: gatefuse.expert_matmul(x, w, ids, weight_scale=scales, precision="exact"),
        lambda x: slots(x, values * scales[:, None, None], ids),
        [torch.randn(shape, device=torch_device)],
    )


def banks(device, *leading):
    shapes = ("Q4_K", F, H), ("Q6_K", F, H), ("Q8_0", H, F)
    return zip(*(both(device, name, *leading, *shape) for name, *shape in shapes), strict=True)


@pytest.mark.parametrize(("kind", "compiled"), [*((kind, False) for kind in ACTIVATIONS), ("swiglu", True)])
def test_moe_experts(torch_device, kind, compiled):
    packed, (gate, up, down) = banks(torch_device, E)
    ids = torch.tensor(IDS, device=torch_device)
    gate_bias, down_bias = torch.randn(E, F, device=torch_device), torch.randn(E, H, device=torch_device)
    activation = gatefuse.Activation(kind, gate_cap=2, up_cap=3, limit=50, alpha=1.2)
    options = {"gate_bias": gate_bias, "down_bias": down_bias, "activation": activation, "precision": "exact"}

    def theirs(x, shares):
        inner = ACTIVATIONS[kind](slots(x, gate, ids, gate_bias), slots(x, up, ids))
        return (slots(inner, down, ids, down_bias) * shares[..., None]).sum(1)

    assert_same_gradients(
        lambda x, shares: gatefuse.moe_experts(x, *packed, ids + 3, shares, first_expert=3, **options),
        theirs,
        [torch.randn(T, width, device=torch_device) for width in (H, K)],
        compiled,
    )


def test_what_the_activation_clamps_passes_no_gradient():
    packed, _ = banks("cpu", E)
    x, ids, high = torch.randn(T, H, requires_grad=True), torch.tensor(IDS), torch.full((E, F), 30.0)
    options = {"activation": "swiglu_clamped", "gate_bias": high, "up_bias": -high}
    gatefuse.moe_experts(x, *packed, ids, torch.ones(T, K), **options).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize(("score", "compiled"), [("softmax", False), ("sigmoid", False), ("softmax", True)])
def test_the_layer_and_its_router(torch_device, score, compiled):
    (packed, (gate, up, down)), (shared, shared_values) = banks(torch_device, E), banks(torch_device)
    router, shared_router = (
        torch.randn(E, H, device=torch_device) / 8,
        torch.randn(H, device=torch_device) / 16,
    )
    bias = torch.randn(E, device=torch_device) / 8
    routing = gatefuse.Routing(K, score=score, normalize=score == "softmax", bias=bias, scale=2.5)
    layer = gatefuse.MoE(
        router, *packed, routing, shared=shared, shared_router=shared_router, precision="exact"
    )

    def theirs(x):
        scores = (x @ router.T).softmax(1) if score == "softmax" else (x @ router.T).sigmoid()
        ids = (scores + bias).topk(K).indices
        shares = scores.gather(1, ids)
        shares = 2.5 * (shares / shares.sum(1, keepdim=True) if routing.normalize else shares)
        routed = slots(functional.silu(slots(x, gate, ids)) * slots(x, up, ids), down, ids)
        own = (functional.silu(x @ shared_values[0].T) * (x @ shared_values[1].T)) @ shared_values[2].T
        return (routed * shares[..., None]).sum(1) + (x @ shared_router).sigmoid()[:, None] * own

    assert_same_gradients(lambda x: layer(x), theirs, [torch.randn(T, H, device=torch_device)], compiled)


def test_a_backward_pass_makes_nothing_as_large_as_a_matrix_and_keeps_only_the_inputs():
    packed, _ = banks("cpu", E)
    x, shares, kept = torch.randn(T, H, requires_grad=True), torch.rand(T, K), []
    with LargestFloats() as largest:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: kept.append(one.numel()) or one, lambda one: one
        ):
            result = gatefuse.moe_experts(x, *packed, torch.tensor(IDS), shares)
        result.sum().backward()
    assert kept == [T * H, T * K, T * K]
    assert largest.values == T * K * F
    assert np.isfinite(x.grad.numpy()).all()


def test_other_gradients_stay_errors():
    x, w = torch.randn(T, H, requires_grad=True), torch.randn(F, H)
    with pytest.raises(NotImplementedError, match=r"linear has no gradient for w;"):
        gatefuse.linear(x, w.clone().requires_grad_()).sum().backward()
    with pytest.raises(NotImplementedError, match="for a result that is written in place"):
        gatefuse.linear(x, w, out=torch.empty(T, F))
    (first,) = torch.autograd.grad(gatefuse.linear(x, w).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()
