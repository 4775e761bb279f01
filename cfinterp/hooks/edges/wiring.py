"""How each head reads the residual stream and writes to it, and a check that the stream is a sum.

Edge circuits give every query, key and value an input of its own. No model has hooks for that on
every architecture, so the norm and the projections around attention are redone here from the
weights. All the rest (rotation, masks, windows, the MLPs) is left to the model.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from cfinterp.errors import NotASum, require
from cfinterp.hooks.core.engine import observe, run
from cfinterp.hooks.core.interventions import Intervention
from cfinterp.hooks.core.sites import Key, Site
from cfinterp.models.adapter import Adapter, precise
from cfinterp.models.model import Model
from cfinterp.tasks import Batch

INPUTS = ("q", "k", "v")
EditHeads = Callable[[Key, Tensor], Tensor]
"""`edit(key, activation)` at q, k, v or z, where k and v have a row for each query head."""


class Norm(NamedTuple):
    """A LayerNorm or an RMSNorm without its bias. With an `eps` of None, nothing is rescaled."""

    gain: Float[Tensor, " d_model"]
    centred: bool
    eps: float | None

    @classmethod
    def of(cls, module: nn.Module, like: Float[Tensor, "d_model ..."]) -> "Norm":
        """Measure a norm by running it, since each architecture stores its own differently."""
        signs = 1 - 2 * (torch.arange(len(like), device=like.device) % 2).float()
        unit, small = F.layer_norm(signs, signs.shape, eps=0), 3e-3
        rows = torch.stack([64 * unit, 128 * unit, small * unit, 64 * torch.ones_like(unit)])
        rows = rows[None].to(like.dtype)
        odd = (precise(module(rows)) - precise(module(-rows)))[0] / 2
        large, doubled, tiny, constant = odd.norm(dim=1).tolist()
        if doubled >= 1.5 * large:
            return cls(odd[0] / unit / 64, constant < large / 4, None)
        eps = max(small**2 * ((large / tiny) ** 2 - 1), 1e-12)
        return cls(odd[0] / unit, constant < large / 4, eps)

    def standardise(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        """`x` as it is just before the gain."""
        if self.centred and self.eps is not None:
            return F.layer_norm(x, x.shape[-1:], eps=self.eps)
        return self._centre(x) / self.scale(x)

    def scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        """What each token's vector is divided by."""
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        return (self._centre(x).norm(dim=-1, keepdim=True).square() / x.shape[-1] + self.eps).sqrt()

    def _centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centred else x


class Wiring:
    """The linear maps around each layer's attention, checked on the first of `prompts`.

    Attributes:
        has_mlps: Whether the blocks have MLPs.
        parallel: Whether an MLP reads the stream from before its own block's attention.
        group: The number of query heads that share a key and a value.
        norms: The norm ahead of each layer's attention.
        biases: What q, k and v have on top of `norm.standardise(stream) @ reads(key)`.
    """

    def __init__(self, adapter: Adapter, prompts: Batch) -> None:
        self.adapter, self.has_mlps = adapter, "mlp_out" in adapter.sites
        require(adapter.n_heads, "This model has no attention heads, so it has no edge circuit.")
        self.layers = range(adapter.n_layers)
        outputs = ["attn_out", "mlp_out"] if self.has_mlps else ["attn_out"]
        names = ["resid_pre", *INPUTS, "z", *outputs, "resid_post"]
        self.keys = [(name, layer) for layer in self.layers for name in names]
        if (anatomy := adapter.anatomy) is not None:
            if anatomy.post_norm:
                raise NotASum("this model's blocks normalise the stream itself")
            for name, layer in self.keys:
                if (name, layer) not in anatomy.hooks or name not in adapter.editable:
                    raise NotASum(f"layer {layer} of this model has no {name} that can be edited")
        sample = next(prompts.chunks(2)).to(adapter.device)
        seen = observe(adapter, sample, self.keys)
        self.group = adapter.n_heads // seen["k", 0].shape[2]
        self._weights: dict[Key, Tensor] = {}
        self.norms: list[Norm] = []
        self.biases: dict[Key, Float[Tensor, "head d_head"]] = {}
        with adapter.passing(sample):
            for layer in self.layers:
                self._read_weights(layer)
            self._check({key: precise(x[sample.real_tokens]) for key, x in seen.items()})
        self._check_heads_apart(sample, seen)
        self.parallel = self.has_mlps and "resid_mid" not in adapter.sites
        if self.parallel:  # some serial blocks only hide that site
            silence = Intervention(Site("attn_out", 0), lambda x, _: torch.zeros_like(x))
            after = observe(adapter, sample, [("mlp_out", 0)], cell=[silence])
            self.parallel = torch.equal(after["mlp_out", 0], seen["mlp_out", 0])

    def reads(
        self, key: Key, heads: list[int] | slice = slice(None)
    ) -> Float[Tensor, "head d_model d_head"]:
        """Each head's map from the standardised stream to its q, k or v."""
        norm = self.norms[key[1]]
        weight = precise(self.ungrouped(self._weights[key], 0)[heads]) * norm.gain[:, None]
        return weight.sub_(weight.mean(1, keepdim=True)) if norm.centred else weight

    def writes(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """Each head's map from its z to the stream."""
        return precise(self._weights["z", layer])

    def ungrouped(self, x: Tensor, axis: int) -> Tensor:
        """`x` with a row for each query head on this axis."""
        copies = self.adapter.n_heads // x.shape[axis]
        return x if copies == 1 else x.repeat_interleave(copies, axis)

    @contextlib.contextmanager
    def editing_heads(self, edit: EditHeads) -> Iterator[list[Intervention]]:
        """One pass's interventions that apply `edit`. Each query head has its own key and value."""
        if self.group == 1:
            keys = [key for key in self.keys if key[0] in (*INPUTS, "z")]
            yield [
                Intervention(Site(*key), partial(lambda key, x, _: edit(key, x), key))
                for key in keys
            ]
            return
        with self.adapter.state.lock, contextlib.ExitStack() as stack:
            cell = []
            for layer in self.layers:
                turns = _Turns(self, self.adapter.lens.blocks[layer].attn, layer, edit)
                stack.enter_context(
                    turns.module.register_forward_pre_hook(turns.note_call, with_kwargs=True)
                )
                cell += [
                    Intervention(Site(name, layer), partial(turns.feed, name)) for name in INPUTS
                ]
                cell.append(Intervention(Site("z", layer), turns.gather))
            yield cell

    def _check_heads_apart(self, sample: Batch, seen: dict[Key, Tensor]) -> None:
        """Disturb the first group of heads in each layer, and see that no other head moves.

        Where all heads share their keys and values, the first head's query is disturbed alone.
        """
        if self.adapter.n_heads == 1:
            return
        names, group = (INPUTS, self.group) if self.group < self.adapter.n_heads else (("q",), 1)
        moved: dict[int, Tensor] = {}

        def disturb(x: Tensor, _: Batch) -> Tensor:
            own = group * x.shape[2] // self.adapter.n_heads
            return torch.cat([3 * x[:, :, :own] + x.abs().mean(), x[:, :, own:]], 2)

        def restore(layer: int, z: Tensor, _: Batch) -> Tensor:
            new, old = (precise(x[sample.real_tokens][:, group:]) for x in (z, seen["z", layer]))
            moved[layer] = (new - old).norm() > max(1e-3, 4 * torch.finfo(z.dtype).eps) * old.norm()
            return seen["z", layer]

        cell = [Intervention(Site(name, layer), disturb) for layer in self.layers for name in names]
        cell += [Intervention(Site("z", layer), partial(restore, layer)) for layer in self.layers]
        run(self.adapter, sample, cell)
        if any(moved.values()):
            cause = "a norm across heads"
            if any(self.adapter.attached_hooks()):
                cause += ", or perhaps because of the hooks on it"
            raise NotASum(f"one head's input changes the other heads, as under {cause}")

    def _read_weights(self, layer: int) -> None:
        model, heads = self.adapter.model, self.adapter.n_heads
        block: Any
        if isinstance(model, Model) and self.adapter.runs_directly():
            block = model.fused.blocks[layer]
            weights = [
                *block.qkv.weight.unflatten(0, (3, heads, -1)).mT,
                block.attn_out.weight.T.unflatten(0, (heads, -1)),
            ]
        else:
            block = self.adapter.lens.blocks[layer]
            try:
                weights = [getattr(block.attn, f"W_{letter}") for letter in "QKVO"]
            except (AttributeError, NotImplementedError, RuntimeError, ValueError) as error:
                raise NotASum(f"layer {layer}'s attention weights cannot be read") from error
        for name, weight in zip((*INPUTS, "z"), weights, strict=True):
            self._weights[name, layer] = weight.detach()
        norm = getattr(block, "ln1", None) or nn.Identity()
        self.norms.append(Norm.of(getattr(norm, "original_component", norm), weights[0][0]))

    def _check(self, seen: dict[Key, Tensor]) -> None:
        """Hold every step of the sum to what the model computed, and note the biases."""
        tolerance = max(1e-3, 4 * torch.finfo(self._weights["z", 0].dtype).eps)

        def bias(found: Tensor, expected: Tensor, reason: str) -> Tensor:
            """Their difference, which must be the same at every token."""
            if found.shape == expected.shape:
                offset, sizes = (found - expected).median(0).values, found.flatten(1).norm(dim=1)
                errors = (found - expected - offset).flatten(1).norm(dim=1)
                if (errors <= tolerance * (sizes + sizes.median() + offset.norm())).all():
                    return offset
            if any(self.adapter.attached_hooks()):
                reason += ", perhaps because of the hooks now attached"
            raise NotASum(reason)

        for layer in self.layers:
            stream, where = seen["resid_pre", layer], f"layer {layer} of this model"
            if layer:
                bias(stream, seen["resid_post", layer - 1], f"the stream changes ahead of {where}")
            added = torch.einsum("the,hed->td", seen["z", layer], self.writes(layer))
            bias(seen["attn_out", layer], added, f"{where} rescales the sum of its heads")
            total = stream + seen["attn_out", layer] + seen.get(("mlp_out", layer), 0)
            bias(seen["resid_post", layer], total, f"{where} does more than add to the stream")
            standard = self.norms[layer].standardise(stream)
            for name in INPUTS:
                self.biases[name, layer] = bias(
                    self.ungrouped(seen[name, layer], 1),
                    torch.einsum("td,hde->the", standard, self.reads((name, layer))),
                    f"the {name} of {where} is no projection of the normed stream",
                )


class _Attended(Exception):
    """Ends a repeat of attention, and carries its z."""


class _Turns:
    """Runs grouped-query attention once for each member of a group, on that member's k and v."""

    def __init__(self, wiring: Wiring, module: nn.Module, layer: int, edit: EditHeads) -> None:
        self.wiring, self.module, self.layer, self.edit = wiring, module, layer, edit
        self.turn = 0
        self.edited: dict[str, Tensor] = {}

    def note_call(self, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        uncached = {name: None if "past" in name else value for name, value in options.items()}
        self.again = partial(self.module, *arguments, **uncached)

    def feed(self, name: str, x: Tensor, _: Batch) -> Tensor:
        if not self.turn:
            self.edited[name] = self.edit((name, self.layer), self.wiring.ungrouped(x, 2))
        members = slice(None) if name == "q" else slice(self.turn, None, self.wiring.group)
        return self.edited[name][:, :, members].contiguous()

    def gather(self, z: Tensor, _: Batch) -> Tensor:
        if self.turn:
            raise _Attended(z)
        group = self.wiring.group
        parts = [z[:, :, ::group]]
        for turn in range(1, group):
            self.turn = turn
            try:
                self.again()
            except _Attended as done:
                parts.append(done.args[0][:, :, turn::group])
        return self.edit(("z", self.layer), torch.stack(parts, 3).flatten(2, 3))
