"""The probe bank against scikit-learn loops, and against training probes one at a time."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import nn

from benchmarks.timing import median_seconds, show, timed
from cfinterp import experiments, hooks, load, probes
from cfinterp.models import load_pretrained


def against_scikit_learn(
    name: str, sites: dict[Any, Any], y: np.ndarray, ours: Any, theirs: Any, repeats: int
) -> dict[str, Any]:
    """Both standardise, fit on the first 80% and score on the rest. Only ours adds intervals.

    Each is timed at its best of `repeats` calls.
    """
    cut = len(y) * 4 // 5
    parts = np.where(np.arange(len(y)) < cut, "train", "test").astype(object)
    if isinstance(theirs, RidgeCV):  # it chooses alpha by leave-one-out, and we on validation rows
        parts[cut * 3 // 4 : cut] = "validation"

    def loop() -> list[float]:
        model = make_pipeline(StandardScaler(), theirs)
        small = next(iter(sites.values())).shape[1] < 100  # then its threads only slow it down
        with threadpool_limits(1 if small else None):
            return [model.fit(x[:cut], y[:cut]).score(x[cut:], y[cut:]) for x in sites.values()]

    def bank() -> Any:
        return probes.fit(sites, {"y": y}, probe=ours, split=parts, control=None)["score"]

    (fast, scores), (slow, expected) = (
        min((timed(work) for _ in range(repeats)), key=lambda r: r[0]) for work in (bank, loop)
    )
    return {
        "case": name,
        "ours, s": fast,
        "peer, s": slow,
        "ratio": slow / fast,
        "largest gap in score": np.abs(np.subtract(scores, expected)).max(),
    }


def one_at_a_time(probe: Any, x: torch.Tensor, y: torch.Tensor) -> None:
    """One epoch of one probe, and its validation pass, in plain PyTorch."""
    linear = isinstance(probe, probes.Nuclear)
    with torch.random.fork_rng():
        last = nn.Linear(768 if linear else probe.hidden[0], 17)
        first = (
            []
            if linear
            else [nn.Dropout(probe.dropout), nn.Linear(768, probe.hidden[0]), nn.ReLU()]
        )
        net = nn.Sequential(*first, nn.Dropout(probe.dropout), last)
        optimizer = torch.optim.Adam(net.parameters(), 0.001)
        for rows in torch.randperm(3000).split(32):
            loss = F.cross_entropy(
                net(F.normalize(x[rows]) if linear else x[rows]), y[rows]
            ) / math.log(2)
            if linear:
                loss = loss + probe.penalty * torch.linalg.matrix_norm(
                    torch.cat([last.weight, last.bias[:, None]], 1), "nuc"
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            net.eval()(x[3000:4000])


def default_grid() -> dict[str, Any]:
    """Probe-Ably's 100 probes and their controls. The loop is timed on a sample and scaled up."""
    random = np.random.default_rng(0)
    y = random.integers(17, size=5000)
    x = (random.normal(size=(5000, 768)) + 0.15 * random.normal(size=(17, 768))[y]).astype(
        np.float32
    )
    schedule: dict[str, Any] = {"batch_size": 32, "epochs": 25, "lr": 0.001}
    shares = np.random.default_rng(0).uniform(size=50).tolist()
    penalties = [0.0, *np.exp2(np.linspace(-10, 3, 49)).tolist()]
    widths = np.exp2(np.linspace(2, 4.99, 50)).astype(int).tolist()
    grid: list[Any] = [
        probes.Nuclear(penalty=penalty, dropout=0.51 * share, **schedule)
        for penalty, share in zip(penalties, shares, strict=True)
    ] + [
        probes.MLP(hidden=(width,), dropout=share / 2, input_dropout=share / 2, **schedule)
        for width, share in zip(widths, shares, strict=True)
    ]
    metrics = ["accuracy", "selectivity", "hypervolume"]
    fast, _ = timed(
        lambda: probes.fit(
            x, {"y": y}, probe=grid, metrics=metrics, control="memorisation", select=False
        )
    )
    sample, data = grid[2::5], (torch.tensor(x), torch.tensor(y))
    epoch = sum(median_seconds(partial(one_at_a_time, p, *data), 1) for p in sample) / len(sample)
    slow = epoch * 25 * 2 * len(grid)
    return {
        "case": "Probe-Ably's default grid",
        "ours, s": fast,
        "peer, s": slow,
        "ratio": slow / fast,
    }


def main(conllu: Path | None = None, grid: bool = True) -> None:
    """`conllu` is a treebank file, such as UD English EWT's dev set, for the case of BERT."""
    run = load("regression", device="cpu")
    batch = run.task.sample(6400, n=8)
    acts = hooks.collect(run.model, batch, ["resid_mid", "mlp_out", "resid_post"], [14, 15, 16, 17])
    sites = {
        f"{key} {at} {half}": part.contiguous().numpy()
        for key, tensor in acts.items()
        for at in range(4)
        for half, part in enumerate(tensor[:, at].chunk(2, 1))
    }
    value, alphas = batch.latents["u_z"][:, 0].numpy(), probes.Ridge().alpha
    classes = np.digitize(value, np.quantile(value, [0.25, 0.5, 0.75]))
    rows = [
        against_scikit_learn("ridge, 96 sites", sites, value, probes.Ridge(), RidgeCV(alphas), 7),
        against_scikit_learn(
            "logistic, 96 sites",
            sites,
            classes,
            probes.Logistic(1.0),
            LogisticRegression(max_iter=1000),
            1,
        ),
    ]
    if conllu is not None:
        sentences = experiments.read_conllu(conllu)
        bert = load_pretrained("google-bert/bert-base-uncased", "cpu")
        layers = hooks.word_vectors(bert, [sentence.words for sentence in sentences])
        tags = np.array([tag for sentence in sentences for tag in sentence.tags])
        arrays = {site: tensor.numpy() for site, tensor in layers.items()}
        rows.append(
            against_scikit_learn(
                "logistic, BERT's 13 layers",
                arrays,
                tags,
                probes.Logistic(0.01),
                LogisticRegression(C=0.01, max_iter=1000),
                1,
            )
        )
    show(rows + ([default_grid()] if grid else []))


if __name__ == "__main__":
    tyro.cli(main)
