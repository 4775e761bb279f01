"""One optimiser step, and the state that the next one depends on."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from cfinterp.devices import (
    Device,
    full_precision,
    has_fast_bfloat16,
    products_in,
    resolve_device,
    seeded,
    without_waiting,
)
from cfinterp.errors import InputError, require
from cfinterp.models import Model
from cfinterp.models.products import keep_freed_memory
from cfinterp.models.recurrent import cudnn_precision
from cfinterp.models.seam.gradients import clear_lens_gradients, collect_lens_gradients
from cfinterp.stats import Estimate
from cfinterp.tasks import Batch
from cfinterp.training.compiling import Forward, compiled
from cfinterp.training.config import Config
from cfinterp.training.distributed import ProcessGroup
from cfinterp.training.memory import check_memory, training_bytes
from cfinterp.training.muon import Muon

EVALUATION_SIZE = 256
EVALUATION_SEED = -1
WORTH_COMPILING = 1000

ExtraLoss = Callable[[Model, Batch, int], Tensor]


class Trainer:
    """A model and its optimisers, to step by hand. `cfinterp.train` adds logging and saving.

    A step's data depends only on the seed and the step, so no random state needs saving.

    Args:
        config: What to train.
        where: A device, or this process's place among several.
        extra_loss: As in `cfinterp.train`.

    Example:
        >>> from cfinterp.training import PRESETS, Trainer
        >>> trainer = Trainer(PRESETS["repeat"], "cpu")
        >>> loss = trainer.step()
        >>> trainer.done
        1
    """

    @full_precision(grad=True)
    def __init__(
        self,
        config: Config,
        where: Device | ProcessGroup = "auto",
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        group = where if isinstance(where, ProcessGroup) else ProcessGroup(resolve_device(where))
        device, cuda = group.device, group.device.type == "cuda"
        require(
            config.batch_size >= group.size,
            f"batch_size = {config.batch_size} leaves some of the {group.size} processes without a "
            f"sequence. Make it at least {group.size}.",
        )
        require(
            extra_loss is None or group.size == 1,
            "An extra loss needs a single process. Train without torchrun.",
        )
        if device.type != "meta":
            share = -(-config.batch_size // group.size)
            check_memory(training_bytes, config.task, config.model, share, device)
        keep_freed_memory()
        self.config, self.group, self.done = config, group, 0
        self.extra_loss = extra_loss
        self.last_extra_loss: Tensor | None = None
        self.task = config.task.to(device)
        self.model = Model(config.model, config.task.spec, config.seed).to(device)
        self.net = self.model.fused
        automatic = config.precision == "auto" and has_fast_bfloat16(device)
        self.half = automatic or config.precision == "bfloat16"
        self._forward: Forward = DistributedDataParallel(self.net) if group.size > 1 else self.net
        self._eager = self._forward
        worthwhile = cuda and config.steps >= WORTH_COMPILING and not config.model.recurrent
        if config.compile == "on" or (config.compile == "auto" and worthwhile):
            alone = group.size == 1  # overlapping the exchange of gradients breaks the graph
            self._forward = compiled(self._forward, config.cuda_graphs and cuda and alone, alone)
        self._drawn: tuple[int, Batch] | None = None

        self.params = [param for param in self.net.parameters() if param.requires_grad]
        matrices = [p for p in self.net.blocks.parameters() if p.requires_grad and p.ndim == 2]
        rest = [param for param in self.params if all(param is not m for m in matrices)]
        groups = [{"params": rest, "weight_decay": 0.0}]
        self.optimizers: list[torch.optim.Optimizer] = []
        if config.optimizer == "muon":
            self.optimizers.append(Muon(matrices, config.muon_lr, config.weight_decay, self.half))
        else:
            groups.append({"params": matrices, "weight_decay": config.weight_decay})
        fused = config.fused_optimizer or None
        self.optimizers.append(
            torch.optim.AdamW(groups, config.lr, (0.9, config.beta2), fused=fused)
        )

    @full_precision()
    def batch(self) -> Batch:
        """Draw the data of the next step.

        Returns:
            The whole batch, of which each process trains on a part.
        """
        config, count = self.config, self.task.steps_per_draw
        first = self.done - self.done % count
        if self._drawn is None or self._drawn[0] != first:
            with without_waiting():
                self._drawn = first, self._draw(first)
        start = (self.done - first) * config.batch_size
        return self._drawn[1] if count == 1 else self._drawn[1][start : start + config.batch_size]

    def _draw(self, first: int) -> Batch:
        generator = seeded("train", self.config.seed, first, device=self.group.device)
        size = self.task.steps_per_draw * self.config.batch_size
        return self.task.training_batch(size, generator, self.config.progress(first))

    @full_precision()
    def _check_data(self, since: int) -> None:
        """Draw the steps' data again, with the task's checks that training on a GPU skips."""
        count = self.task.steps_per_draw
        for first in range(since - since % count, self.done + 1, count):
            self._draw(first)

    @property
    def progress(self) -> float:
        """How far the task's curriculum has got, from 0 to 1."""
        return self.config.progress(self.done)

    @full_precision(grad=True)
    def step(self) -> Float[Tensor, ""]:
        """Take one optimiser step, without waiting for the device.

        Returns:
            The task's loss before the step.
        """
        config, batch = self.config, self.batch()
        with _kernels(config):
            loss = self._backward(batch)
            if self.extra_loss is not None:
                self.last_extra_loss = self._extra_backward(self.extra_loss, batch)
            if config.clip is not None:
                grads = [param.grad.flatten() for param in self.params if param.grad is not None]
                norm = torch.cat(grads).norm()  # one call costs less than one for each parameter
                torch.nn.utils.clip_grads_with_norm_(self.params, config.clip, norm)
            factor = config.lr_factor(self.done)
            for optimizer in self.optimizers:
                for part in optimizer.param_groups:
                    part["lr"] = optimizer.defaults["lr"] * factor
                optimizer.step()
                optimizer.zero_grad()
        self.done += 1
        return loss

    def _backward(self, batch: Batch) -> Float[Tensor, ""]:
        """Compute the loss and its gradients, without compiling from now on if that fails."""
        try:
            loss = self._loss(batch)
            loss.backward()
            return loss.detach()
        except Exception as error:
            if self._forward is self._eager or isinstance(error, torch.OutOfMemoryError):
                raise
            reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        self._forward = self._eager
        self.net.zero_grad()
        loss = self._backward(batch)  # if this fails too, the compiler was not at fault
        require(
            self.config.compile == "auto",
            f"torch.compile does not work here ({reason}). Set compile to auto or off.",
        )
        warnings.warn(
            f"torch.compile does not work here, so training goes on without it ({reason}).",
            stacklevel=3,
        )
        return loss

    def _extra_backward(self, extra_loss: ExtraLoss, batch: Batch) -> Float[Tensor, ""]:
        clear_lens_gradients(self.model)  # a callback may have left some
        loss = extra_loss(self.model, batch, self.done)
        require(
            isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad,
            "extra_loss must return one number that has a gradient. Take the mean over prompts, "
            "and pass grad=True to `hooks.predict`.",
        )
        loss.backward()
        collect_lens_gradients(self.model)
        return loss.detach()

    @full_precision()
    def next_loss(self) -> float:
        """Try the present weights on the next step's data.

        Returns:
            The task's loss, in float32.
        """
        batch = self.batch()
        return self.task.loss(self.net(batch), batch, self.progress).item()

    def _loss(self, batch: Batch) -> Float[Tensor, ""]:
        """This process's part, weighted so that the mean of the parts is the whole batch's loss."""
        if self.group.size == 1:
            return self.task.loss(self._forward(batch, self.half), batch, self.progress)
        own = batch[self.group.rank :: self.group.size]
        share = own.total_weights.sum() / batch.total_weights.sum().clamp_min(1e-12)
        loss = self.task.loss(self._forward(own, self.half), own, self.progress)
        return loss * share * self.group.size

    @full_precision()
    def evaluate(self) -> dict[str, Estimate]:
        """Measure the task's headline figures on the 256 prompts that the log uses.

        Returns:
            Each figure by name, with its 95% interval over prompts.
        """
        return self.task.evaluate(self.model.read_unhooked, EVALUATION_SIZE, EVALUATION_SEED)

    def state(self) -> dict[str, Tensor]:
        """Gather what the next step depends on.

        Returns:
            The weights and the optimisers' moments by name. They are not copies.
        """
        state = {f"weights/{name}": tensor for name, tensor in self.net.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                state |= {f"{number}/{index}/{name}": tensor for name, tensor in moments.items()}
        return state

    @full_precision()
    def restore(self, state: dict[str, Tensor], done: int) -> None:
        """Go back to an earlier state. One that lacks a tensor is refused.

        Args:
            state: What `state` returned.
            done: The number of steps that had been taken by then.
        """
        require(0 <= done <= self.config.steps, f"it is from step {done}, past this run's end.")
        if done:  # only a step shows which moments the optimisers keep
            self.done = done - 1
            self.step()
        for key, tensor in self.state().items():
            require(key in state, f"it lacks the tensor {key}.")
            require(state[key].shape == tensor.shape, f"its tensor {key} is another model's.")
            require(state[key].isfinite().all(), f"its tensor {key} holds NaN or infinity.")
        weights = {}
        saved: list[dict[str, Any]] = [one.state_dict() | {"state": {}} for one in self.optimizers]
        try:
            for key, tensor in state.items():
                owner, *path = key.split("/")
                if owner == "weights":
                    weights[path[0]] = tensor
                else:
                    saved[int(owner)]["state"].setdefault(int(path[0]), {})[path[1]] = tensor
            self.net.load_state_dict(weights)
        except (RuntimeError, LookupError, ValueError):
            raise InputError("it belongs to another run.") from None
        for optimizer, moments in zip(self.optimizers, saved, strict=True):
            optimizer.load_state_dict(moments)
        self.done = done


@contextlib.contextmanager
def _kernels(config: Config) -> Iterator[None]:
    """Set torch's global choices of kernel as the config asks, for the length of the block."""
    with contextlib.ExitStack() as undo:
        if config.precision in ("tf32", "float32"):
            undo.enter_context(products_in("high" if config.precision == "tf32" else "highest"))
        if config.model.recurrent:  # the layers see to their forward pass, but not to the backward
            undo.enter_context(cudnn_precision())
        if config.deterministic and not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield
