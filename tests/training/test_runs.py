"""Working on with a run: fine-tuning, extending, saving, callbacks and other prompts."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import cfinterp
from cfinterp import InputError, hooks, stats, tasks
from cfinterp.cli import main
from cfinterp.stats import Estimate
from cfinterp.tasks.batch import take
from cfinterp.training import PRESETS, Trainer

TINY = PRESETS["regression-quick"].override(
    steps=6, log_every=3, checkpoints=1, n_layers=1, d_model=16, n_max=4, precision="float32"
)


def weights(run):
    return torch.cat([weight.flatten() for weight in run.model.parameters()])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return cfinterp.train(TINY, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("task", [{}, {"mechanism": "tanh"}, {"n_max": 7}, {"n_max": 3}])
def test_fine_tuning_starts_from_the_same_function(run, tmp_path, task):
    before = contents(run.path)
    tuned = cfinterp.train(TINY.override(d_model=32), tmp_path, init=run.path, steps=2, task=task)
    start, batch = cfinterp.load(tmp_path, step=0), tuned.task.sample(8, n=3)
    assert torch.allclose(
        start.model.read_unhooked(batch), run.model.read_unhooked(batch), atol=1e-4
    )
    assert not torch.equal(weights(tuned), weights(start))
    assert not torch.allclose(weights(tuned.untrained()), weights(start))
    assert tuned.config.progress(0) == 1 and tuned.provenance["started_from"]["step"] == 6
    assert contents(run.path) == before


def test_fine_tuning_from_a_checkpoint_by_command(run, tmp_path):
    flags = ["--out", str(tmp_path), "--init", str(run.path), "--init-step", "0", "--steps", "1"]
    main(["train", "regression-quick", *flags, "--task.n-max", "4"])
    assert torch.equal(weights(cfinterp.load(tmp_path, step=0)), weights(run.untrained()))
    with pytest.raises(SystemExit):
        main(["train", "regression-quick", *flags, "--overwrite", "--model.no-gated-mlp"])


def test_the_command_says_when_its_error_is_fragile(tmp_path, capsys, monkeypatch):
    figure = stats.estimate(torch.ones(3), "Few prompts.")
    monkeypatch.setattr(tasks.Repeat, "evaluate", lambda *_: {"error": figure})
    main(["train", "repeat", "--out", str(tmp_path), "--steps", "1"])
    assert "'error' is fragile. Few prompts." in capsys.readouterr().out


def test_what_fine_tuning_refuses(run, tmp_path):
    for config, options, message in (
        (TINY, {"n_layers": 2}, "keeps the architecture.*n_layers is 1, not 2"),
        (TINY, {"dim": 2}, "other tokens or outputs"),
        ("repeat", {}, "other tokens or outputs"),
        (TINY, {"extra_loss": lambda *_: torch.tensor(1.0)}, "has a gradient"),
    ):
        with pytest.raises(InputError, match=message):
            cfinterp.train(config, tmp_path, init=run, overwrite=True, **options)
    with pytest.raises(InputError, match="did not start from these weights"):
        cfinterp.train(TINY, tmp_path, init=run.untrained(), resume=True, curriculum_from=1.0)
    with pytest.raises(InputError, match="which it starts from"):
        cfinterp.train(TINY, run.path, init=run, overwrite=True)


def test_what_fine_tuning_warns_of(run, tmp_path):
    with hooks.ablate(run.model, [(0, 0)], mode="zero"), pytest.warns(match="not its hooks"):
        tuned = cfinterp.train(TINY, tmp_path / "tuned", init=run, steps=1)
    with pytest.warns(match="starts from random weights"):
        cfinterp.train(tuned.config, tmp_path / "fresh")


@pytest.mark.parametrize("kind", ["full", "mlp_only", "gru"])
def test_an_extra_loss_through_the_lens_trains_as_one_through_the_fused_pass(kind):
    config = TINY.override(kind=kind, optimizer="adam", warmup=0)
    prompts = config.task.sample(8)
    losses = (
        lambda model, *_: 100 * take(model(prompts), prompts.read_at).square().mean(),
        lambda model, *_: 100 * model.fused(prompts).square().mean(),
        None,
    )
    moments = []
    for extra in losses:
        trainer = Trainer(config, "cpu", extra)
        trainer.step(), trainer.step()
        moments.append(
            torch.cat([v.flatten() for k, v in trainer.state().items() if k.endswith("avg")])
        )
    hooked, fused, plain = moments
    assert (hooked - fused).norm() < 1e-3 * (plain - fused).norm()


def test_a_run_with_an_extra_loss_resumes_only_with_it(run, tmp_path):
    def shrink(model, batch, step):
        return step * model.fused.read_out.weight.square().sum()

    def stop(row, _):
        if row["step"] == 3:
            raise KeyboardInterrupt

    unbroken = cfinterp.train(TINY, tmp_path / "a", init=run, extra_loss=shrink)
    with pytest.raises(KeyboardInterrupt):
        cfinterp.train(TINY, tmp_path / "b", init=run, extra_loss=shrink, callback=stop)
    with pytest.raises(InputError, match="the extra loss shrink"):
        cfinterp.train(TINY, tmp_path / "b", init=run, resume=True)
    with pytest.raises(InputError, match="the extra loss shrink"):
        cfinterp.train(TINY, tmp_path / "b", init=run, resume=True, extra_loss=lambda *_: 0)
    resumed = cfinterp.train(TINY, tmp_path / "b", init=run, extra_loss=shrink, resume=True)
    assert torch.equal(weights(resumed), weights(unbroken))
    assert (resumed.log["extra_loss"][1:] > 0).all()


def test_extending_keeps_the_run_and_is_reproduced_by_its_config(run, tmp_path):
    folder = cfinterp.train(TINY, tmp_path / "a").path
    with pytest.raises(InputError, match="To extend it, add --steps 10"):
        cfinterp.train(TINY.override(steps=10), folder, resume=True)
    main(["train", str(folder), "--out", str(folder), "--resume", "--steps", "10"])
    longer = cfinterp.load(folder)
    assert longer.log["step"].tolist() == [0, 3, 6, 9, 10] and longer.config.extended_from == (6,)
    assert torch.equal(weights(cfinterp.load(folder, step=6)), weights(run))
    assert not torch.equal(weights(longer), weights(run))
    assert torch.equal(weights(cfinterp.train(longer.config, tmp_path / "b")), weights(longer))
    assert cfinterp.train(TINY, folder, resume=True, steps=12).config.extended_from == (6, 10)


def test_the_manuals_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    last = PRESETS["regression-quick"].steps
    monkeypatch.setitem(PRESETS, "regression-quick", TINY.override(steps=3))
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    assert f"--init-step {last} " in page
    for line in re.findall(r"^cfinterp (.*)", page, re.M):
        shorter = re.sub(
            r"--init-step \d+", "--init-step 3", re.sub(r"(--steps \d)0+", r"\1", line)
        )
        main(shorter.split() + ["--workers", "1"] * line.startswith("sweep"))
    assert cfinterp.load("runs/a").config.stretches == [(0, 3), (3, 5)]
    assert cfinterp.load("runs/branch").provenance["started_from"]["step"] == 3
    assert len(list(tmp_path.glob("runs/depth/*/model.safetensors"))) == 8


def test_an_extension_has_its_own_schedule_and_no_curriculum():
    config = TINY.override(steps=14, extended_from=(10,), warmup=2, decay=0.5)
    assert [config.lr_factor(step) for step in range(8, 14)] == pytest.approx(
        [0.4, 0.2, 0.5, 1, 1, 0.5]
    )
    assert [config.progress(step) for step in (0, 5, 10, 13)] == [0, 0.5, 1, 1]


def test_an_edited_model_is_saved_as_a_run(run, tmp_path):
    edited, batch = cfinterp.load(run.path), run.task.sample(8)
    for name, weight in edited.model.lens.state_dict(keep_vars=True).items():
        if name.startswith("unembed") and weight.ndim == 2:
            weight.data = 2 * weight.data  # a new tensor, which the fused weights have not seen
    saved = edited.save(tmp_path)
    assert torch.allclose(saved.predict(batch), 2 * run.predict(batch), atol=1e-5)
    with pytest.raises(InputError, match="already holds a run"):
        run.save(tmp_path)
    with hooks.ablate(edited.model, [(0, 0)], mode="zero"), pytest.warns(match=r"hooks.*not saved"):
        edited.save(tmp_path, overwrite=True)
    before = contents(tmp_path)
    edited.model.fused.read_out.weight.data.fill_(math.nan)
    with pytest.raises(InputError, match="NaN"):
        edited.save(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_the_callback_sees_each_saved_row_and_changes_nothing(run, tmp_path):
    rows = []

    def watch(row, live):
        assert torch.equal(weights(live), weights(cfinterp.load(live.path, step=row["step"])))
        rows.append(row)

    watched = cfinterp.train(TINY, tmp_path, callback=watch)
    assert [row["error"] for row in rows] == pytest.approx(watched.log["error"].tolist())
    assert torch.equal(weights(watched), weights(run))


def test_evaluating_on_another_distribution(run):
    other = tasks.Regression(n_max=4, prior="normal")
    expected = other.evaluate(run.model.read_unhooked, 64)["error"].value
    for task in (other, {"prior": "normal"}):
        assert run.evaluate(64, task=task)["error"].value == pytest.approx(expected, rel=1e-4)
    assert run.evaluate(64)["error"].value != pytest.approx(expected, rel=1e-2)
    with pytest.raises(InputError, match="other tokens or outputs"):
        run.evaluate(task=tasks.Repeat())
    twice = run.with_task({"prior": "normal"}).with_task({"mechanism": "tanh"})
    assert (twice.task.prior, twice.task.mechanism) == ("normal", "tanh")


def test_longer_prompts_need_rotary_positions(run, tmp_path):
    scalar = TINY.override(index_token="scalar", steps=1)
    with pytest.raises(InputError, match=r"learned index tokens.*from 1 to 4"):
        run.evaluate(n=9)
    with pytest.raises(InputError, match="20 tokens, and it has learned 10 positions"):
        cfinterp.train(scalar, tmp_path / "learned").evaluate(n=9)
    rotary = cfinterp.train(scalar, tmp_path / "rotary", positions="rotary")
    expected = tasks.Regression(n_max=9, index_token="scalar").evaluate(
        rotary.model.fused, 64, 0, 9
    )
    assert rotary.evaluate(64, n=9)["error"].value == pytest.approx(
        expected["error"].value, rel=1e-4
    )
    with (
        hooks.ablate(rotary.model, [(0, 0)], mode="zero"),
        pytest.raises(InputError, match="with_task"),
    ):
        rotary.evaluate(64, n=9)


@dataclass(frozen=True)
class Scripted(tasks.Repeat):
    """Its one figure rises from 0 to 1 between steps 240 and 280, whatever the model does."""

    name = "scripted"
    clock = [0]  # noqa: RUF012

    def training_batch(self, size, generator, progress):
        self.clock[0] = round(progress * 400)
        return super().training_batch(size, generator, progress)

    def evaluate(self, predictor, size=0, seed=0, n=None):
        value = min(max((self.clock[0] - 240) / 40, 0), 1)
        return {"accuracy": Estimate(value, value - 0.01, value + 0.01)}


def test_dense_checkpoints_cover_the_rise_alone_and_change_no_weight(tmp_path):
    task = tasks.register(Scripted)(vocab=5, length=5, n_min=2, n_max=2)
    config = TINY.override(
        task=task, steps=400, log_every=400, batch_size=1, kind="attn_only", optimizer="adam"
    )
    plain = cfinterp.train(config, tmp_path / "plain")
    with pytest.raises(ZeroDivisionError):
        cfinterp.train(
            config, tmp_path / "dense", dense_checkpoints=True, callback=lambda *_: 1 / 0
        )
    dense = cfinterp.train(config, tmp_path / "dense", resume=True)
    with pytest.warns(match="without dense checkpoints"):
        cfinterp.train(config, plain.path, resume=True, dense_checkpoints=True)
    assert torch.equal(weights(dense), weights(plain)) and plain.checkpoints == [0, 400]
    extra = torch.tensor(dense.checkpoints[1:-1])
    assert 235 < extra[0] <= 243 and 278 <= extra[-1] < 290 and extra.diff().max() <= 4
    assert not torch.equal(
        *(weights(cfinterp.load(dense.path, step=s)) for s in extra[:2].tolist())
    )


def test_kernel_settings_hold_during_a_step_and_are_put_back():
    seen = []

    def look(model, batch, step):
        seen.append(
            (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.rnn.fp32_precision)
        )
        return model.fused.read_out.weight.sum()

    before = torch.backends.cudnn.rnn.fp32_precision
    Trainer(TINY.override(kind="lstm", deterministic=True), "cpu", look).step()
    Trainer(TINY.override(kind="lstm", precision="tf32"), "cpu", look).step()
    assert seen == [(True, "ieee"), (False, "tf32")]
    assert torch.backends.cudnn.rnn.fp32_precision == before
    assert not torch.are_deterministic_algorithms_enabled()
