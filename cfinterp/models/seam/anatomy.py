"""Finding out, by running a model, which of TransformerLens's hooks mean what our sites say.

TransformerLens gives every architecture the same hook names, but not the same tensors: on BERT its
`hook_attn_out` is the normed residual stream, and in a mixture of experts its `hook_post` holds no
neurons. So each site is held to the identity that defines it, on one tiny prompt.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cfinterp.models.hooking import READ_ONLY, SITES, Key, attached, is_internal
from cfinterp.models.seam.lens import Lens, evaluating, modules_of

ALSO = {"attn_out": ["attn.o.hook_out"], "resid_mid": ["ln1.hook_out"]}
"""Where a site lies in a post-norm block, if TransformerLens's own name for it is wrong."""
WITNESSES = ["ln1.hook_in", "ln2.hook_in", "mlp.hook_in", "mlp.hook_out"]


@dataclass(frozen=True)
class Anatomy:
    """What one pass showed of a model."""

    hooks: dict[Key, str]
    """The TransformerLens hook of each site that means what its name says."""
    editable: frozenset[str]
    """The sites at which an edit reaches the rest of the block."""
    causal: bool
    """Whether a token's residual stream ignores the tokens after it."""
    post_norm: bool
    """Whether a block normalises the residual stream itself."""


class _Done(Exception):
    """Ends a pass that has shown what was wanted."""


def examine(lens: Lens) -> Anatomy:
    """Check every site of every layer. No hook of the user's runs meanwhile."""
    tokens = some_tokens(lens, lens.cfg.d_vocab, min(5, lens.cfg.n_ctx)).repeat(2, 1)
    tokens[1, -1] = tokens[1, 0]
    layers = range(lens.cfg.n_layers)
    names = [*SITES.values(), *(name for more in ALSO.values() for name in more), *WITNESSES]
    seen = _run(lens, tokens, [f"blocks.{i}.{name}" for i in layers for name in names], layers[-1])
    hooks: dict[Key, str] = {}
    post_norm = False
    for layer in layers:
        block = {name: seen[key] for name in names if (key := f"blocks.{layer}.{name}") in seen}
        valid, normed = _valid_sites(block, tokens)
        hooks |= {(site, layer): f"blocks.{layer}.{name}" for site, name in valid.items()}
        post_norm |= normed

    editable = {"resid_post"}
    for site in SITES.keys() - {*READ_ONLY, "resid_post"}:
        if (layer := min((at for name, at in hooks if name == site), default=-1)) >= 0:
            after = [hooks[key] for key in (("z", layer), ("resid_post", layer)) if key in hooks]
            after = [name for name in after if name != hooks[site, layer]]
            poisoned = _run(lens, tokens, after, layer, {hooks[site, layer]: torch.nan})
            if any(not torch.equal(poisoned[name], seen[name]) for name in after):
                editable.add(site)
    last = seen.get(hooks.get(("resid_post", layers[-1]), ""))
    causal = last is None or _close(last[0, :-1], last[1, :-1])
    return Anatomy(hooks, frozenset(editable), causal, post_norm)


def visible_keys(lens: Lens, anatomy: Anatomy, length: int) -> Bool[Tensor, "layer query key"]:
    """The keys that each query can see in each layer, which a sliding window narrows.

    With queries of zero, a head spreads its attention over exactly those.
    """
    layers = range(lens.cfg.n_layers)
    names = [anatomy.hooks["pattern", layer] for layer in layers]
    flat = {hook: 0.0 for (site, _), hook in anatomy.hooks.items() if site == "q"}
    tokens = some_tokens(lens, lens.cfg.d_vocab, length)
    seen = _run(lens, tokens, names, layers[-1], flat, lambda p: p.amax(1) > 0)
    return torch.cat([seen[name] for name in names])


def _valid_sites(
    block: dict[str, Tensor], tokens: Int[Tensor, "batch pos"]
) -> tuple[dict[str, str], bool]:
    """The hook of each site that passes its check, and whether the block is post-norm."""
    batch, length = tokens.shape

    def shaped(site: str, name: str) -> bool:
        found = block[name].shape if name in block else ()
        if site == "pattern":
            return len(found) == 4 and (found[0], *found[2:]) == (batch, length, length)
        return len(found) == 3 + (site in ("q", "k", "v", "z")) and found[:2] == tokens.shape

    choices = {
        site: [name for name in (hook, *ALSO.get(site, ())) if shaped(site, name)]
        for site, hook in SITES.items()
    }
    valid = {site: names[0] for site, names in choices.items() if names}
    value = {site: block[name] for site, name in valid.items()}

    # The residual stream is a sum: attention adds `attn_out` to it, and the MLP adds `mlp_out`.
    for site in ("attn_out", "resid_mid", "mlp_out"):
        valid.pop(site, None)
    post_norm = False
    for name in choices["attn_out"] if "resid_pre" in value else ():
        mid = value["resid_pre"] + block[name]
        normed = _close(mid, block.get("ln1.hook_in")) and not _close(mid, value["resid_pre"])
        mid = block["ln1.hook_out"] if normed else mid
        mids = [each for each in choices["resid_mid"] if _close(mid, block[each])]
        end = mid + value["mlp_out"] if "mlp_out" in value else mid
        whole = _close(end, value.get("resid_post")) or (
            normed and _close(end, block.get("ln2.hook_in"))
        )
        if whole or mids:
            valid["attn_out"], post_norm = name, normed
            valid |= {"resid_mid": mids[0]} if mids else {}
            valid |= {"mlp_out": SITES["mlp_out"]} if whole and "mlp_out" in value else {}
            break

    # A mixture of experts puts its input and its output under the names of the neurons.
    for site, other in (("mlp_pre", "mlp.hook_in"), ("mlp_post", "mlp.hook_out")):
        if (
            site in value
            and other in block
            and torch.equal(value[site].flatten(), block[other].flatten())
        ):
            del valid[site]
    # A head's output is its pattern times its values.
    if {"pattern", "v", "z"} <= value.keys():
        pattern, v = value["pattern"], value["v"].transpose(1, 2)
        mixed = pattern.to(v) @ v.repeat_interleave(pattern.shape[1] // v.shape[1], 1)
        if not _close(mixed.transpose(1, 2).flatten(2), value["z"].flatten(2)):
            del valid["v"]
    return valid, post_norm


def _close(found: Float[Tensor, "..."], expected: Float[Tensor, "..."] | None) -> bool:
    """Whether each token's vector is the expected one, up to the model's rounding."""
    if expected is None or found.numel() != expected.numel():
        return False
    tolerance = max(2e-3, 4 * torch.finfo(found.dtype).eps)
    error = (found.float() - expected.reshape(found.shape).to(found.device).float()).norm(dim=-1)
    return bool((error <= tolerance * found.float().norm(dim=-1)).all())


def some_tokens(model: Any, d_vocab: int, length: int) -> Int[Tensor, "1 pos"]:
    """Ids from the middle of the vocabulary, where special tokens are rare."""
    ids = (d_vocab // 2 + torch.arange(length)) % d_vocab
    return ids[None].to(next(model.parameters()).device)


def _run(
    lens: Lens,
    tokens: Int[Tensor, "batch pos"],
    names: list[str],
    last: int,
    fill: dict[str, float] | None = None,
    reduce: Any = torch.clone,
) -> dict[str, Tensor]:
    """The activations at `names` up to the layer `last`, with those in `fill` set to a constant."""
    seen: dict[str, Tensor] = {}
    points = lens.hook_dict

    def stop(*_: Any) -> None:
        raise _Done

    def read(name: str) -> Any:
        return lambda x, hook: seen.update({name: reduce(x)}) if isinstance(x, Tensor) else None

    def write(value: float) -> Any:
        return lambda x, hook: torch.full_like(x, value)

    hooks = [(name, write(value)) for name, value in (fill or {}).items()]
    hooks += [(name, read(name)) for name in names if name in points]
    with (
        torch.no_grad(),
        evaluating(lens),
        without_hooks(lens),
        attached(lens, hooks),
        lens.blocks[last].register_forward_hook(stop),
        contextlib.suppress(_Done),
    ):
        lens(tokens)
    return seen


@contextlib.contextmanager
def without_hooks(lens: Lens) -> Iterator[None]:
    """Set aside the user's hooks and interventions, and then put them back in their order."""
    points, held = set(lens.hook_dict.values()), []
    try:
        for module in {*modules_of(lens), *points}:
            for kind in ("_forward_pre_hooks", "_forward_hooks"):
                hooks = getattr(module, kind)
                own = {i: f for i, f in hooks.items() if is_internal(f) and module not in points}
                if len(own) < len(hooks):
                    held.append((hooks, OrderedDict(hooks)))
                    hooks.clear()
                    hooks.update(own)
        yield
    finally:
        for hooks, before in held:
            added = {i: f for i, f in hooks.items() if i not in before}  # by a bridge's first pass
            hooks.clear()
            hooks.update(before | added)
