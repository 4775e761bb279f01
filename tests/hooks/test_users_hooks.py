"""The tools give the same numbers as whole passes do, whatever else the user has attached."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cfinterp import InputError, hooks
from cfinterp.hooks import Site
from cfinterp.models.seam.resuming import hugging_face_cache, recording_blocks


def last_logit(outputs, batch):
    return outputs[:, -1, 5]


def steering_block(model):
    def push(_, __, output):
        (output if torch.is_tensor(output) else output[0])[:, -1] += torch.arange(32.0) / 8

    return model.blocks[0].register_forward_hook(push)


def batch_mean(model):
    return hooks.intervene(model, Site("mlp_out", 2), lambda x, _: x.mean(0))


def carried_forward(model):
    held = []

    def swap(x, _):
        held.append(x)
        return x if len(held) % 2 else held[-2]

    return hooks.intervene(model, [Site("mlp_out", 0), Site("mlp_out", 2)], swap)


@pytest.mark.parametrize("attach", [steering_block, batch_mean, carried_forward])
def test_a_sweep_equals_one_whole_pass_for_each_head(pretrained, tokens, attach):
    model, expected = pretrained("llama"), []
    heads = [(1, 0), (1, 1), (2, 0)]
    with attach(model):
        for head in heads:
            with hooks.ablate(model, [head]):
                expected.append(model(tokens)[:, -1, 5].mean().item())
        table = hooks.ablation_sweep(model, tokens, last_logit, heads=heads)
    assert (table["baseline"] + table["effect"]).tolist() == pytest.approx(expected, abs=1e-4)


def test_the_copying_score_is_read_from_the_weights_alone(repeat, tokens):
    model = repeat[0]
    expected = hooks.head_scores(model, tokens, "copying")
    model.lens.add_hook("ln_final.hook_normalized", lambda x, hook: x.roll(1, -1))
    model.lens.ln_final.register_forward_hook(lambda _, __, x: x.roll(1, -1))
    assert hooks.head_scores(model, tokens, "copying").equals(expected)


def test_another_threads_pass_is_not_recorded(repeat, tokens):
    lens = repeat[0].lens
    with (
        recording_blocks(lens) as streams,
        ThreadPoolExecutor(1) as pool,
        pytest.raises(InputError, match="Another thread"),
    ):
        pool.submit(lens, tokens).result()
    assert not streams


def test_a_position_is_not_counted_from_the_end_of_a_cache(pretrained, tokens):
    model, cache = pretrained("llama"), hugging_face_cache()
    with hooks.intervene(model, Site("resid_post", 0, 1), lambda x, _: 0 * x):
        model(tokens[:, :6], past_key_values=cache)
        with pytest.raises(InputError, match="continuing from a cache"):
            model(tokens[:, 6:], past_key_values=cache)
