"""Recurrent baselines: stacked LSTM, GRU or Elman layers between the transformer's own ends."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from cfinterp.errors import InputError
from cfinterp.models.config import ModelConfig
from cfinterp.models.fused import Affine
from cfinterp.models.read_in import OutputUnits, ReadIn, exact_product, position_ids
from cfinterp.models.scans import hidden_states, weights_of
from cfinterp.tasks.base import Spec
from cfinterp.tasks.batch import Batch, take


@contextlib.contextmanager
def cudnn_precision() -> Iterator[None]:
    """Let cuDNN's recurrent kernels round to TF32 only if matrix products may. By default they do."""
    settings: Any = torch.backends.cudnn.rnn
    before, allowed = settings.fp32_precision, torch.backends.cuda.matmul.fp32_precision == "tf32"
    try:
        settings.fp32_precision = "tf32" if allowed else "ieee"
        yield
    finally:
        settings.fp32_precision = before


class _Layer:
    """Makes a recurrent layer do on CUDA what it does on the CPU."""

    training: bool

    def forward(self, *inputs: Any) -> Any:
        # cuDNN has no backward pass in eval mode. Without dropout the outputs are the same.
        before, self.training = self.training, torch.is_grad_enabled()
        try:
            with cudnn_precision():
                return super().forward(*inputs)  # type: ignore[misc]
        finally:
            self.training = before


class _LSTM(_Layer, nn.LSTM):
    pass


class _GRU(_Layer, nn.GRU):
    pass


class _Elman(_Layer, nn.RNN):
    pass


LAYERS: dict[str, type[nn.LSTM | nn.GRU | nn.RNN]] = {"lstm": _LSTM, "gru": _GRU, "elman": _Elman}


class FusedRecurrent(nn.Module):
    """Holds the weights. A packed query branches from the state after the last token it sees."""

    def __init__(self, config: ModelConfig, spec: Spec, generator: torch.Generator) -> None:
        super().__init__()
        self.config, self.spec, width = config, spec, config.d_model
        self.read_in = ReadIn(config, spec, generator)
        self.blocks = nn.ModuleList(
            LAYERS[config.kind](width, width, batch_first=True, device="meta")
            for _ in range(config.n_layers)
        ).to_empty(device="cpu")
        for name, parameter in self.blocks.named_parameters():
            parameter.data.uniform_(-(width**-0.5), width**-0.5, generator=generator)
            if "bias_hh" in name and config.kind != "elman":
                parameter.data[width : 2 * width] += 1  # the gate that keeps the state starts open
        self.read_out = Affine(width, spec.d_output, generator, 0.1, bias=False)
        self.output_units = OutputUnits(spec)

    def forward(self, batch: Batch, half: bool = False) -> Float[Tensor, "batch ... d_output"]:
        """The outputs at the batch's `read_at`. The state is a running sum, so `half` is unused."""
        x = self.read_in(batch)
        for layer in self.blocks:
            x = hidden_states(layer, x) if batch.visible is None else _branch(layer, x, batch)
        outputs = exact_product(take(x, batch.read_at), self.read_out.weight.T)
        return self.output_units(outputs)


def _branch(
    layer: nn.Module, x: Float[Tensor, "batch pos d_model"], batch: Batch
) -> Float[Tensor, "batch pos d_model"]:
    if batch.packing is None:
        raise InputError("A recurrent model needs `packing` beside `visible` in a packed batch.")
    (context, length), width = batch.packing, x.shape[2]
    hidden = hidden_states(layer, x[:, :context])
    last_seen = position_ids(batch).expand(len(x), -1)[:, context::length] - 1

    def at_fork(states: Float[Tensor, "batch context d"]) -> Float[Tensor, "1 branches d"]:
        return take(states, last_seen).reshape(1, -1, width)

    start: Tensor | tuple[Tensor, Tensor] = at_fork(hidden)
    if isinstance(layer, nn.LSTM):
        start = at_fork(hidden), at_fork(_cell_states(layer, x[:, :context], hidden))
    branches = hidden_states(layer, x[:, context:].reshape(-1, length, width), start)
    return torch.cat([hidden, branches.reshape(len(x), -1, width)], 1)


def _cell_states(
    layer: nn.LSTM, x: Float[Tensor, "batch pos d"], hidden: Float[Tensor, "batch pos d"]
) -> Float[Tensor, "batch pos d"]:
    """The cell states, which the fused kernel does not return, by a scan in log(pos) steps."""
    input_weight, state_weight, input_bias, state_bias = weights_of(layer)
    before = F.pad(hidden[:, :-1], (0, 0, 1, 0))
    gates = F.linear(x, input_weight, input_bias) + F.linear(before, state_weight, state_bias)
    write, keep, content, _ = gates.chunk(4, -1)
    cell, keep, reach = write.sigmoid() * content.tanh(), keep.sigmoid(), 1
    while reach < x.shape[1]:
        cell = cell + keep * F.pad(cell[:, :-reach], (0, 0, reach, 0))
        keep, reach = keep * F.pad(keep[:, :-reach], (0, 0, reach, 0)), 2 * reach
    return cell
