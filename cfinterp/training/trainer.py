"""One optimiser step, and the state that the next one depends on."""

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.models import Model
from cfinterp.tasks import Batch
from cfinterp.training.config import Config
from cfinterp.training.muon import Muon

EVALUATION_SIZE = 256
EVALUATION_SEED = -1


class Trainer:
    """A step's data depends only on the seed and the step, so no random state needs saving."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, self.done = config, device, 0
        self.task = config.task.to(device)
        self.net = Model(config.model, config.task.spec, config.seed).fused.to(device)
        self.half = config.precision == "bfloat16" or (
            config.precision == "auto"
            and device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self.params = [param for param in self.net.parameters() if param.requires_grad]
        matrices = [p for p in self.net.blocks.parameters() if p.requires_grad and p.ndim == 2]
        rest = [param for param in self.params if all(param is not m for m in matrices)]
        groups = [{"params": rest, "weight_decay": 0.0}]
        self.optimizers: list[torch.optim.Optimizer] = []
        if config.optimizer == "muon":
            self.optimizers.append(Muon(matrices, config.muon_lr, config.weight_decay))
        else:
            groups.append({"params": matrices, "weight_decay": config.weight_decay})
        self.optimizers.append(
            torch.optim.AdamW(groups, config.lr, (0.9, config.beta2), fused=True)
        )

    def batch(self) -> Batch:
        """The data of the next step."""
        generator = seeded("train", self.config.seed, self.done, device=self.device)
        return self.task.training_batch(self.config.batch_size, generator, self.progress)

    @property
    def progress(self) -> float:
        """The share of the steps that are done."""
        return self.done / self.config.steps

    def step(self) -> Float[Tensor, ""]:
        """Take one step and return its loss, without waiting for the device."""
        config, batch = self.config, self.batch()
        loss = self.task.loss(self.net(batch, self.half), batch, self.progress)
        loss.backward()
        if config.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.params, config.clip, foreach=True)
        rising = (self.done + 1) / max(config.warmup, 1)
        falling = (1 - self.progress) / config.decay if config.decay else 1
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * min(rising, 1, falling)
            optimizer.step()
            optimizer.zero_grad()
        self.done += 1
        return loss.detach()

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """The task's headline figures, on prompts kept for watching training."""
        figures = self.task.evaluate(self.net, EVALUATION_SIZE, EVALUATION_SEED)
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
