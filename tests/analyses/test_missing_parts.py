"""No study describes a part that the model lacks."""

import re

import pytest

import cfinterp
from analyses import (
    attention_patterns,
    emergence,
    induction_heads,
    latent_causal_probing,
    latent_probes,
    sde,
)

TINY = {
    "steps": 2,
    "checkpoints": 2,
    "n_layers": 1,
    "d_model": 8,
    "batch_size": 4,
    "progress": False,
}
ABSENT = {
    "mlp_only": r"\bheads?\b|attention",
    "gru": r"\bheads?\b|attention|residual stream|MLP\b(?! probe)",
    "attn_only": r"MLP\b(?! probe)",
}


@pytest.fixture
def words_of(tmp_path):
    """A report's visible text, and what its figures' axes and legends say."""

    def read(report):
        report.save(tmp_path / "report")
        page = (tmp_path / "report/report.html").read_text()
        text = re.sub(r"<(script|style).*?</\1>|<[^>]*>", " ", page, flags=re.S)
        drawn = [(trace.name, trace.x) for figure in report.figures for trace in figure.data]
        notes = re.findall(r'"showarrow":false,"text":"(.*?)"', page)
        assert notes
        return f"{text} {drawn} {notes}"

    return read


@pytest.mark.parametrize("kind", ABSENT)
def test_on_regression(kind, tmp_path, words_of):
    run = cfinterp.train("regression-quick", tmp_path / "run", kind=kind, n_max=3, **TINY)
    probed = latent_probes.analyse(run, prompts=60)
    for report in (probed, emergence.analyse(run)):
        assert not re.findall(ABSENT[kind], words_of(report))
    sites = set(probed.tables["probes"]["site"]) - {"resid_pre", "resid_post"}
    assert sites == {"mlp_only": {"mlp_out"}, "gru": set(), "attn_only": {"z"}}[kind]
    for study in (induction_heads, attention_patterns):
        if kind == "attn_only":
            words = words_of(study.analyse(run))
            assert "1 attention-only layer of" in words and not re.findall(ABSENT[kind], words)
        else:
            with pytest.raises(cfinterp.InputError, match="no heads"):
                study.analyse(run)


def test_on_trajectories_and_the_grid_world(tmp_path, words_of):
    run = cfinterp.train("sde-quick", tmp_path / "sde", kind="mlp_only", **TINY)
    report = sde.analyse(run, prompts=16)
    assert list(report.tables) == ["errors"] and not re.findall(
        ABSENT["mlp_only"], words_of(report)
    )
    run = cfinterp.train("gridworld-quick", tmp_path / "grid", kind="mlp_only", **TINY)
    report = latent_causal_probing.analyse(run, scale="smoke")
    assert not re.findall(ABSENT["mlp_only"], words_of(report))
    assert report.tables["mediation"]["head"].isna().all()
