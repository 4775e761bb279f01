"""One optimiser step, and the state that the next one depends on."""

import contextlib
from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from cfinterp.devices import has_fast_bfloat16, seeded
from cfinterp.errors import require
from cfinterp.models import Model
from cfinterp.tasks import Batch
from cfinterp.training.compiling import Forward, compiled
from cfinterp.training.config import Config
from cfinterp.training.distributed import Team
from cfinterp.training.muon import Muon

EVALUATION_SIZE = 256
EVALUATION_SEED = -1
WORTH_COMPILING = 1000


class Trainer:
    """A step's data depends only on the seed and the step, so no random state needs saving."""

    def __init__(self, config: Config, team: Team) -> None:
        device, cuda = team.device, team.device.type == "cuda"
        require(
            config.batch_size % team.size == 0,
            f"batch_size = {config.batch_size} does not divide among {team.size} processes. "
            f"Make it a multiple of {team.size}.",
        )
        self.config, self.team, self.done = config, team, 0
        self.task = config.task.to(device)
        self.model = Model(config.model, config.task.spec, config.seed).to(device)
        self.net = self.model.fused
        automatic = config.precision == "auto" and has_fast_bfloat16(device)
        self.half = automatic or config.precision == "bfloat16"
        self._forward: Forward = DistributedDataParallel(self.net) if team.size > 1 else self.net
        worthwhile = cuda and config.steps >= WORTH_COMPILING and not config.model.recurrent
        if config.compile == "on" or (config.compile == "auto" and worthwhile):
            alone = team.size == 1  # overlapping the exchange of gradients breaks the graph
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

    def batch(self) -> Batch:
        """The data of the next step, for all the processes."""
        config, count = self.config, self.task.steps_per_draw
        first = self.done - self.done % count
        if self._drawn is None or self._drawn[0] != first:
            generator = seeded("train", config.seed, first, device=self.team.device)
            size, progress = count * config.batch_size, first / config.steps
            self._drawn = first, self.task.training_batch(size, generator, progress)
        start = (self.done - first) * config.batch_size
        return self._drawn[1] if count == 1 else self._drawn[1][start : start + config.batch_size]

    @property
    def progress(self) -> float:
        """The share of the steps that are done."""
        return self.done / self.config.steps

    def step(self) -> Float[Tensor, ""]:
        """Take one step and return its loss, without waiting for the device."""
        config = self.config
        with _tf32(config.precision == "tf32"):
            loss = self._loss(self.batch())
            loss.backward()
        if config.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.params, config.clip)
        rising = (self.done + 1) / max(config.warmup, 1)
        falling = (1 - self.progress) / config.decay if config.decay else 1
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * min(rising, 1, falling)
            with _tf32(config.precision == "tf32"):
                optimizer.step()
            optimizer.zero_grad()
        self.done += 1
        return loss.detach()

    @torch.no_grad()
    def next_loss(self) -> float:
        """The loss of the present weights on the next step's data."""
        batch = self.batch()
        return self.task.loss(self.net(batch), batch, self.progress).item()

    def _loss(self, batch: Batch) -> Float[Tensor, ""]:
        """This process's part, weighted so that the mean of the parts is the whole batch's loss."""
        if self.team.size == 1:
            return self.task.loss(self._forward(batch, self.half), batch, self.progress)
        own = batch[self.team.rank :: self.team.size]
        share = own.total_weights.sum() / batch.total_weights.sum().clamp_min(1e-12)
        loss = self.task.loss(self._forward(own, self.half), own, self.progress)
        return loss * share * self.team.size

    def evaluate(self) -> dict[str, float]:
        """The task's headline figures, on prompts kept for watching training."""
        figures = self.task.evaluate(self.model.read_unhooked, EVALUATION_SIZE, EVALUATION_SEED)
        return {name: figure.value for name, figure in figures.items()}

    def state(self) -> dict[str, Tensor]:
        """The weights and the optimisers' moments."""
        state = {f"weights/{name}": tensor for name, tensor in self.net.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, moments in optimizer.state_dict()["state"].items():
                state |= {f"{number}/{index}/{name}": tensor for name, tensor in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor], done: int) -> None:
        """Go back to what `state()` returned after `done` steps."""
        weights, saved = {}, [optimizer.state_dict() for optimizer in self.optimizers]
        for key, tensor in state.items():
            owner, *path = key.split("/")
            if owner == "weights":
                weights[path[0]] = tensor
            else:
                saved[int(owner)]["state"].setdefault(int(path[0]), {})[path[1]] = tensor
        self.net.load_state_dict(weights)
        for optimizer, moments in zip(self.optimizers, saved, strict=True):
            optimizer.load_state_dict(moments)
        self.done = done


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """Let CUDA round float32 products to TF32 inside the block."""
    if not allowed:
        yield
        return
    before = torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("high")
        yield
    finally:
        torch.set_float32_matmul_precision(before)
