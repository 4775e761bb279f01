"""GRU and Elman layers for training on the CPU, with their gradients written out.

PyTorch has a fused CPU kernel for the LSTM only. For the other two it records every small
operation of every time step, which costs more than the arithmetic. Here a step is a few operations
in place, and whatever does not depend on the previous step is computed for all steps at once.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.function import Function
from torch.nn.modules import module

WEIGHTS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
Gradients = tuple[Tensor | None, ...]


def hidden_states(
    layer: nn.Module,
    x: Float[Tensor, "batch pos d"],
    start: Float[Tensor, "1 batch d"] | tuple[Tensor, Tensor] | None = None,
) -> Float[Tensor, "batch pos d"]:
    """What `layer(x, start)[0]` gives, for one batch-first layer."""
    if isinstance(layer, nn.LSTM) or x.device.type != "cpu" or not _can_scan(layer):
        return layer(x, start)[0]
    input_weight, state_weight, input_bias, state_bias = weights_of(layer)
    first = x.new_zeros(len(x), x.shape[2]) if start is None else start[0]
    gated = isinstance(layer, nn.GRU)

    def inputs() -> tuple[Tensor, ...]:
        driven = F.linear(x.transpose(0, 1), input_weight, input_bias)
        return driven, first, state_weight, state_bias

    def recorded(outer: Float[Tensor, "pos batch d"]) -> Gradients:
        cell = torch.gru_cell if gated else torch.rnn_tanh_cell
        return *_recorded_gradients(cell, inputs(), outer), None

    return (_GRUScan if gated else _ElmanScan).apply(*inputs(), recorded).transpose(0, 1)


def weights_of(layer: nn.Module) -> list[Tensor]:
    """The tensors that the layer computes with. Pruning makes them differ from its parameters."""
    return [getattr(layer, name) for name in WEIGHTS]


def _can_scan(layer: nn.Module) -> bool:
    """A scan does not call the layer, so it would miss its hooks, and it knows nothing of autocast."""
    hooked = any(getattr(layer, name) or getattr(module, f"_global{name}") for name in HOOKS)
    return torch.is_grad_enabled() and not (hooked or torch.is_autocast_enabled("cpu"))


def _recorded_gradients(
    cell: Callable[..., Tensor], inputs: tuple[Tensor, ...], outer: Float[Tensor, "pos batch d"]
) -> Gradients:
    """A scan's gradients by autograd, for a caller that will differentiate them again."""
    # One input may depend on another. Each gets a node of its own, so that no path counts twice.
    own = [each.clone().requires_grad_() for each in inputs]
    driven, h, weight, bias = own
    identity = torch.eye(len(bias), dtype=bias.dtype, device=bias.device)
    states = [h := cell(step, h, identity, weight, torch.zeros_like(bias), bias) for step in driven]
    return torch.autograd.grad(torch.stack(states), own, outer, create_graph=True)


class _ElmanScan(Function):
    """h' = tanh(driven + W h + b). Time is the first axis."""

    @staticmethod
    def forward(
        ctx: Any,
        driven: Float[Tensor, "pos batch d"],
        first: Float[Tensor, "batch d"],
        weight: Float[Tensor, "d d"],
        bias: Float[Tensor, " d"],
        recorded: Callable[[Tensor], Gradients],
    ) -> Float[Tensor, "pos batch d"]:
        ctx.recorded = recorded
        states, across = torch.cat([first[None], driven + bias]), weight.T.contiguous()
        h = states.unbind()
        for t in range(len(driven)):
            h[t + 1].addmm_(h[t], across).tanh_()
        ctx.save_for_backward(states, weight)
        return states[1:]

    @staticmethod
    def backward(ctx: Any, outer: Float[Tensor, "pos batch d"]) -> Gradients:
        if torch.is_grad_enabled():
            return ctx.recorded(outer)
        states, weight = ctx.saved_tensors
        grads = F.pad(outer, (0, 0, 0, 0, 1, 0)).contiguous()
        g, slopes = grads.unbind(), (1 - states[1:].square()).unbind()
        for t in reversed(range(len(outer))):
            g[t].addmm_(g[t + 1].mul_(slopes[t]), weight)
        return grads[1:], grads[0], *_parameter_gradients(grads[1:], states), None


class _GRUScan(Function):
    """The equations of `torch.nn.GRU`, with reset gate r, update gate z and candidate n."""

    @staticmethod
    def forward(
        ctx: Any,
        driven: Float[Tensor, "pos batch gates"],
        first: Float[Tensor, "batch d"],
        weight: Float[Tensor, "gates d"],
        bias: Float[Tensor, " gates"],
        recorded: Callable[[Tensor], Gradients],
    ) -> Float[Tensor, "pos batch d"]:
        ctx.recorded = recorded
        d, across = first.shape[1], weight.T.contiguous()
        states = first.new_empty(len(driven) + 1, *first.shape)
        gates, candidates = driven + bias, driven[..., 2 * d :].clone()
        states[0], gates[..., 2 * d :] = first, bias[2 * d :]
        views = (gates, gates[..., : 2 * d], *gates.chunk(3, -1), candidates)
        h = states.unbind()
        for t, (gate, both, r, z, recalled, n) in enumerate(zip(*views, strict=True)):
            gate.addmm_(h[t], across)
            both.sigmoid_()
            torch.lerp(n.addcmul_(r, recalled).tanh_(), h[t], z, out=h[t + 1])
        ctx.save_for_backward(states, weight, gates, candidates)
        return states[1:]

    @staticmethod
    def backward(ctx: Any, outer: Float[Tensor, "pos batch d"]) -> Gradients:
        if torch.is_grad_enabled():
            return ctx.recorded(outer)
        states, weight, gates, n = ctx.saved_tensors
        r, z, recalled = gates.chunk(3, -1)
        by_candidate = (1 - z) * (1 - n.square())
        by_recalled = by_candidate * r
        by_gate = torch.stack(
            [by_recalled * recalled * (1 - r), (states[:-1] - n) * z * (1 - z), by_recalled], 2
        )
        inner, grads = by_gate.flatten(2), F.pad(outer, (0, 0, 0, 0, 1, 0)).contiguous()
        g, wide, split, flat, kept = (
            each.unbind() for each in (grads, grads[:, :, None], by_gate, inner, z)
        )
        for t in reversed(range(len(outer))):
            split[t].mul_(wide[t + 1])
            g[t].addcmul_(g[t + 1], kept[t]).addmm_(flat[t], weight)
        parameters = _parameter_gradients(inner, states)
        torch.mul(by_candidate, grads[1:], out=by_gate[:, :, 2])
        return inner, grads[0], *parameters, None


def _parameter_gradients(
    inner: Float[Tensor, "pos batch gates"], states: Float[Tensor, "pos+1 batch d"]
) -> tuple[Float[Tensor, "gates d"], Float[Tensor, " gates"]]:
    """The gradients of W and b, from that of W h + b at each step."""
    return inner.flatten(0, 1).T @ states[:-1].flatten(0, 1), inner.sum((0, 1))
