"""The seam with TransformerLens: the only module that knows which version is installed.

On 3.x a lens is a `HookedTransformer`, on 4.x a `TransformerBridge`. TransformerLens takes
seconds to import, so it is imported only when a lens is first needed.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from cfinterp.models.fused import ROTARY_BASE, FusedTransformer

Lens = Any
"""A `HookedTransformer` or a `TransformerBridge`."""


def _has_hooked_transformer() -> bool:
    return version("transformer-lens").startswith("3.")


def build_lens(net: FusedTransformer) -> Lens:
    """A TransformerLens model over the same memory as `net`: editing one edits the other."""
    import transformer_lens.config as configs

    config, spec, weight = net.config, net.spec, net.read_out.weight
    settings = {
        "n_layers": config.n_layers,
        "n_heads": config.n_heads,
        "d_model": config.d_model,
        "d_head": config.head_width,
        "d_mlp": config.d_mlp,
        "n_ctx": spec.n_ctx,
        "d_vocab": spec.n_tokens,
        "d_vocab_out": spec.d_output,
        "act_fn": "gelu",
        "gated_mlp": config.gated_mlp,
        "attn_only": config.kind == "attn_only",
        "normalization_type": "LN",
        "positional_embedding_type": "rotary" if config.positions == "rotary" else "standard",
        "rotary_base": ROTARY_BASE,
        "rotary_adjacent_pairs": True,
        "init_weights": False,
        "device": str(weight.device),
        "dtype": weight.dtype,
    }
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # 3.9 announces the end of HookedTransformer
        if _has_hooked_transformer():
            from transformer_lens import HookedTransformer

            lens = HookedTransformer(configs.HookedTransformerConfig(**settings))
        else:
            from transformer_lens.model_bridge import TransformerBridge

            bridge_config = configs.TransformerBridgeConfig(**settings)
            lens = TransformerBridge.boot_native(
                bridge_config, device=weight.device, dtype=weight.dtype
            )
    held = lens_parameters(lens)
    for name, tensor in lens_views(net, lambda parameter: parameter.data).items():
        held[name].data = tensor
    # The weights are shared, so none of them can hold the task's units. One scale for all outputs
    # goes into the final norm, where it reaches every tool that reads through `ln_final` and `W_U`.
    if spec.output_units:
        _change_output(lens.unembed, net.output_units)
    elif spec.output_scale != 1:
        _change_output(lens.ln_final, partial(torch.mul, other=spec.output_scale))
    return lens.eval()


def _change_output(module: Any, change: Callable[[Tensor], Tensor]) -> None:
    """Change a module's output for good, ahead of its `hook_out` if it has one."""
    if hasattr(module, "hook_out"):
        module.hook_out.register_forward_pre_hook(partial(_changed, change))
    else:
        module.register_forward_hook(partial(_changed, change))


def _changed(
    change: Callable[[Tensor], Tensor], _: nn.Module, inputs: tuple[Tensor], *output: Tensor
) -> Tensor:
    return change((output or inputs)[0])


def unshare(lens: Lens) -> Lens:
    """Give the lens's weights memory of their own, and return it."""
    for weight in lens_parameters(lens).values():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return lens


def lens_parameters(lens: Lens) -> dict[str, Tensor]:
    """A lens's own tensors, by the names that TransformerLens gives them."""
    return dict(lens.state_dict(keep_vars=True))


def modules_of(lens: Lens) -> list[nn.Module]:
    """Every module that runs. A bridge's own list leaves out parts of the model that it wraps."""
    return [*lens.modules(), *getattr(lens, "original_model", nn.Module()).modules()]


@contextlib.contextmanager
def evaluating(lens: Lens) -> Iterator[None]:
    """Turn dropout off, and then put each module's mode back."""
    training = [module for module in modules_of(lens) if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def lens_views(net: FusedTransformer, read: Callable[[Any], Tensor]) -> dict[str, Tensor]:
    """`read(parameter)` for each of `net`'s parameters, as views in the lens's names and shapes."""
    hooked, views = _has_hooked_transformer(), {}

    def norm(name: str, module: nn.Module) -> None:
        for ours, theirs in (("weight", "w"), ("bias", "b")):
            views[f"{name}.{theirs if hooked else ours}"] = read(getattr(module, ours))

    def affine(name: str, bridge: str, letter: str, weight: Tensor, bias: Tensor | None) -> None:
        """Record a [d_out, d_in] map, which HookedTransformer keeps transposed and by head."""
        names = (f"{bridge}.weight", f"{bridge}.bias")
        if hooked:
            names, weight = (f"W_{letter}", f"b_{letter}"), weight.T
            if letter in "QKV" and bias is not None:
                weight = rearrange(weight, "model (head d) -> head model d", head=heads)
                bias = bias.view(heads, -1)
            elif letter == "O":
                weight = weight.unflatten(0, (heads, -1))
        views[f"{name}.{names[0]}"] = weight
        if bias is not None:
            views[f"{name}.{names[1]}"] = bias

    heads = net.config.n_heads
    views["embed.W_E" if hooked else "embed.weight"] = read(net.read_in.tokens)
    if net.read_in.positions is not None:
        views["pos_embed.W_pos" if hooked else "pos_embed.weight"] = read(net.read_in.positions)
    blocks: list[Any] = list(net.blocks)
    for index, block in enumerate(blocks):
        attn, mlp = f"blocks.{index}.attn", f"blocks.{index}.mlp"
        norm(f"blocks.{index}.ln1", block.ln1)
        parts = zip(
            "qkv", read(block.qkv.weight).chunk(3), read(block.qkv.bias).chunk(3), strict=True
        )
        for letter, weight, bias in parts:
            affine(attn, letter, letter.upper(), weight, bias)
        affine(attn, "o", "O", read(block.attn_out.weight), read(block.attn_out.bias))
        if net.config.kind == "attn_only":
            continue
        norm(f"blocks.{index}.ln2", block.ln2)
        if net.config.gated_mlp:
            gate, linear = read(block.mlp_in.weight).chunk(2)
            affine(mlp, "gate", "gate", gate, None)
            affine(mlp, "in", "in", linear, None)
            affine(mlp, "out", "out", read(block.mlp_out.weight), None)
        else:
            affine(mlp, "in", "in", read(block.mlp_in.weight), read(block.mlp_in.bias))
            affine(mlp, "out", "out", read(block.mlp_out.weight), read(block.mlp_out.bias))
    norm("ln_final", net.ln_final)
    read_out = read(net.read_out.weight)
    views["unembed.W_U" if hooked else "unembed.weight"] = read_out.T if hooked else read_out
    return views
