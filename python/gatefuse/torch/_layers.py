"""The modules that stand for those of transformers, where a plain packed one does not fit."""

# mypy: no-warn-return-any

from typing import Any

import torch
from torch import nn

from gatefuse._call import Arguments
from gatefuse._moe_layer import MoE
from gatefuse._packed import Packed
from gatefuse._torch_ops.dispatch import run
from gatefuse._torch_ops.gradients import router_logits
from gatefuse.torch._modules import PackedEmbedding, PackedLinear, PackedModule, PackedMoE, as_rows


class FusedRMSNorm(nn.Module):
    """One kernel, where the norm of transformers takes eight. With `from_one`, its factor is 1 + weight."""

    def __init__(self, weight: torch.Tensor, eps: float, from_one: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.variance_epsilon, self.from_one = eps, from_one

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad):
            if not self.from_one:
                return nn.functional.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.variance_epsilon)
            weight = 1 + self.weight.float()
            return nn.functional.rms_norm(x.float(), x.shape[-1:], weight, self.variance_epsilon).to(x.dtype)
        rows = as_rows(x)
        factor = {"scale": self.weight[None]} if self.from_one else {"weight": self.weight}
        return run("residual_norm", rows, {"x": rows, "eps": self.variance_epsilon, **factor}).view(x.shape)


class ScaledEmbedding(PackedEmbedding):
    def __init__(self, weight: Packed, scale: float, dtype: torch.dtype) -> None:
        super().__init__(weight, dtype=dtype)
        self.scale = scale

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward(ids) * self.scale


class RearrangedLinear(PackedLinear):
    """Up to two matrices, one below the other, with their input or their result in another order.

    Blocks of values cannot be cut, and two formats cannot be joined, so the activations move instead.
    """

    _inputs: torch.Tensor | None
    _outputs: torch.Tensor | None

    def __init__(
        self, arguments: Arguments, inputs: torch.Tensor | None, outputs: torch.Tensor | None
    ) -> None:
        self._set_up(arguments)
        self.out_features += self._shape("w2")[0] if "w2" in arguments else 0
        self.register_buffer("_inputs", inputs, persistent=False)
        self.register_buffer("_outputs", outputs, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = super().forward(x if self._inputs is None else x.index_select(-1, self._inputs))
        return result if self._outputs is None else result.index_select(-1, self._outputs)


class FixedLinear(PackedModule):
    """A router or a part of a shared expert. The engine adapts neither, so it is no target for PEFT."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        arguments = self._arguments()
        arguments["w"], arguments["x"] = arguments["weight"], as_rows(x)
        return run("linear", arguments["x"], arguments).unflatten(0, x.shape[:-1])


def _unchanged(logits: torch.Tensor) -> torch.Tensor:
    return logits


class RecordedMoE(PackedMoE):
    """transformers records `router_logits` by a hook on each module of its router's class.

    So that module stays, without its weights, and the logits pass through it once it has a hook.
    """

    def __init__(self, layer: MoE, router: nn.Module, gives_pair: bool) -> None:
        super().__init__(layer)
        router._parameters.clear()
        router._buffers.clear()
        router.forward = _unchanged
        self.recorder, self.gives_pair = router, gives_pair

    def forward(self, x: torch.Tensor) -> Any:
        if self.recorder._forward_hooks:
            self.recorder(router_logits(self._arguments() | {"x": as_rows(x)}))
        result = super().forward(x)
        return (result, None) if self.gives_pair else result
