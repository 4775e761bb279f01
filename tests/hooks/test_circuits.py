import pytest
import torch

from cfinterp import hooks
from cfinterp.models import Model, ModelConfig
from cfinterp.tasks import Repeat

TASK = Repeat(vocab=16, length=12, n_max=4)
TOKEN, PLACE, PREVIOUS, ANSWER = (slice(16 * i, 16 * i + 16) for i in range(4))


@pytest.fixture(scope="module")
def planted():
    """Head 0.2 writes the previous token and 1.1 looks it up; 0.0 and 1.3 are decoys."""
    model = Model(
        ModelConfig("attn_only", n_layers=2, n_heads=4, d_model=64), TASK.spec
    ).requires_grad_(False)
    net, eye = model.fused, torch.eye(16)
    for name, weight in net.named_parameters():
        weight.fill_(float("ln" in name and "weight" in name))
    net.read_in.tokens[:, TOKEN], net.read_in.positions[:, PLACE] = eye, eye[:12]

    def plant(layer, head, query, key, match, value, out):
        q, k, v = net.blocks[layer].qkv.weight.view(3, 4, 16, 64)[:, head]
        q[:, query], k[:, key], v[:, value] = 8 * eye, match, eye / 5
        if out:
            net.blocks[layer].attn_out.weight.view(64, 4, 16)[out, head] = eye

    plant(0, 2, PLACE, PLACE, eye.roll(1, 0), TOKEN, PREVIOUS)
    plant(1, 1, TOKEN, PREVIOUS, eye, TOKEN, ANSWER)
    plant(0, 0, PLACE, PLACE, eye.roll(1, 0), TOKEN, None)
    plant(1, 3, TOKEN, PREVIOUS, eye, TOKEN, None)
    net.read_out.weight[:, ANSWER] = 4 * eye
    return model


def test_exactly_the_planted_mechanism_is_found(planted):
    pairs = TASK.pairs(64)
    scores = hooks.head_scores(planted, pairs.base, "induction").set_index(["layer", "head"])[
        "score"
    ]
    assert (
        scores[1, 1] == pytest.approx(scores[1, 3]) and scores[1, 3] > 0.9
    )  # attention cannot tell
    assert hooks.find_circuit(planted, pairs) == [(0, 2), (1, 1)]
    paths = {
        name: hooks.path_patch(planted, pairs.base, pairs.source, receiver=(1, 1), input=name)[
            "effect"
        ]
        for name in "qkv"
    }
    assert paths["k"][2] > 0.4 and paths["k"].drop(2).abs().max() < 1e-6
    assert max(paths["q"].abs().max(), paths["v"].abs().max()) < 0.05
    carried = hooks.interchange(planted, pairs, "z", layers=[1])["score"]
    assert carried[1] > 0.9 and carried.drop(1).abs().max() < 1e-6


def test_a_planted_decay_scores_one(planted):
    back = torch.arange(12)[:, None] - torch.arange(12)
    patterns = torch.stack([0.8**back, back == 1, back == 0, back >= 0]).tril()
    patterns = patterns / patterns.sum(-1, keepdim=True).clamp_min(1e-9)
    with planted.lens.hooks(
        [("blocks.0.attn.hook_pattern", lambda p, hook: patterns.expand_as(p))]
    ):
        scores, profile = hooks.attention_decay(planted, TASK.sample(8), "query")
    assert scores["score"][[0, 1, 3]].tolist() == pytest.approx(
        [1, 0, scores["chance"][0]], abs=1e-5
    )
    assert profile.set_index(["layer", "head", "distance"])["attention"][0, 1, 1] == pytest.approx(
        1
    )


def test_the_planted_heads_are_enough_and_needed_and_the_decoys_are_neither(planted):
    pairs, real, decoys = TASK.pairs(32), [(0, 2), (1, 1)], [(0, 0), (1, 3)]
    table = hooks.resample_heads(planted, pairs, [real, decoys])
    assert table[["kept", "lost"]].to_numpy().ravel() == pytest.approx([1, 1, 0, 0], abs=1e-4)
    within = hooks.resample_heads(planted, pairs, [[(1, 1)], [(0, 2)]], within=[(1, 1)])
    assert within["lost"].tolist() == pytest.approx([within["kept"][0], 0], abs=1e-4)
    assert hooks.find_core(planted, pairs) == [(1, 1)]
    paths = hooks.circuit_paths(planted, pairs, real + decoys).query("effect.abs() > 0.1")
    assert paths[["source", "target"]].values.tolist() == [["0.2", "1.1"], ["1.1", "output"]]
    roles = hooks.head_roles(planted, pairs)["role"].tolist()
    assert roles[:4] == ["previous_token", "other"] * 2 and roles[5] == roles[7] == "induction"
