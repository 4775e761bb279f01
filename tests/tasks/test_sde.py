import pytest
import torch
import torchsde

from cfinterp import InputError, hooks, tasks
from cfinterp.devices import seeded
from cfinterp.tasks import LotkaVolterra
from cfinterp.tasks.batch import take
from cfinterp.tasks.sde import task as sde_module
from cfinterp.tasks.sde.solver import DRIFTS, integrate, time_steps

DRIFT = DRIFTS["lotka_volterra"]
RATES = torch.tensor([1.1, 0.7, 1.3, 0.9], dtype=torch.float64)
START = torch.tensor([1.5, 0.8], dtype=torch.float64)


def solve(steps, noise):
    path = integrate(
        DRIFT, START.view(1, 1, 2, 1), RATES.view(1, 4, 1), steps[None], noise[None, ..., None]
    )
    return path[0, :, 0, :, 0]


@pytest.mark.parametrize("setting", ["paper", "later"])
def test_equal_starts_give_equal_paths(setting, monkeypatch):
    task, draw = LotkaVolterra(setting, dim=2), sde_module.draw_system
    ordinary = task.sample(16).latents
    assert not torch.allclose(ordinary["factual"], ordinary["counterfactual"], atol=0.1)
    monkeypatch.setattr(
        sde_module, "draw_system", lambda *a: (s := draw(*a))._replace(start=s.factual_start)
    )
    same = task.sample(16).latents
    assert torch.equal(same["factual"], same["counterfactual"])


def test_the_solver_agrees_with_torchsde_on_the_same_brownian_path():
    class System:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t, state):
            (x, y), (a, b, c, d) = state.T, RATES
            return torch.stack([a * x - b * x * y, d * x * y - c * y], 1)

        def g(self, t, state):
            return torch.full_like(state, 0.4)

    dt = 2.0**-10
    times = dt * torch.arange(257, dtype=torch.float64)
    brownian = torchsde.BrownianInterval(0.0, 0.25, (1, 2), torch.float64, entropy=1)
    theirs = torchsde.sdeint(System(), START[None], times, brownian, "euler", dt=dt)[:, 0]
    noise = 0.4 * torch.cat([brownian(t, t + dt) for t in times[:-1]])
    assert torch.allclose(solve(times.diff(), noise), theirs, atol=1e-9)
    assert not torch.allclose(solve(times.diff(), noise.flip(0)), theirs, atol=1e-2)


def test_without_noise_the_invariant_drifts_at_first_order():
    def drift(count):
        x, y = solve(torch.full((count,), 1 / count).double(), torch.zeros(count, 2).double()).T
        invariant = RATES[3] * x - RATES[2] * x.log() + RATES[1] * y - RATES[0] * y.log()
        return (invariant[-1] - invariant[0]).abs()

    assert drift(1000) < 1e-3 and drift(500) / drift(1000) == pytest.approx(2, abs=0.05)


def test_steps_are_short_and_land_on_every_event():
    times = 0.1 * torch.rand(8, 20, generator=seeded(0)).sort().values
    steps, done = time_steps(times, 0.1, 0.001)
    elapsed = torch.nn.functional.pad(steps.cumsum(1), (1, 0))
    assert steps.max() <= 0.001 + 1e-7
    assert torch.allclose(take(elapsed, done), times - times[:, :1], atol=1e-6)


@pytest.mark.parametrize(
    ("setting", "repeat", "increment"), [("paper", 0.0047, 0.0003), ("later", 0.012, 0.002)]
)
def test_reference_errors_match_the_known_figures(setting, repeat, increment):
    figures = LotkaVolterra(setting).evaluate(lambda batch: batch.targets, 6000, n=20)
    assert figures["repeat_last_error"].value == pytest.approx(repeat, rel=0.2)
    assert figures["factual_increment_error"].value == pytest.approx(increment, rel=0.3)


def test_a_drift_of_zero_leaves_only_the_noise():
    task = LotkaVolterra(drift=tasks.register_drift("still", lambda x, y, *_: (0 * x, 0 * y)))
    batch = task.sample(8, n=12)
    assert torch.allclose(batch.latents["factual"].diff(dim=1), batch.latents["noise"], atol=1e-5)
    assert torch.allclose(
        task.references(batch, rollout=True)["factual_increment"], batch.targets, atol=1e-5
    )


def test_exploding_paths_are_masked_and_counted(random_model):
    task = LotkaVolterra(drift=tasks.register_drift("wild", lambda x, y, a, *_: (9 * a * x**3, y)))
    batch, model = task.sample(64), random_model(task)
    assert 0 < batch.latents["masked"].sum() < 64 and batch.inputs.abs().max() < 100
    task.loss(model.fused(batch), batch, 0.0).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_each_query_is_followed_by_its_target_and_points_at_its_twin():
    batch = LotkaVolterra(dim=2).sample(16)
    scored, twins = batch.weights.flatten(1) > 0, batch.positions["twin"]
    assert torch.equal(
        take(batch.inputs, batch.read_at + 1).flatten(1, 2)[scored],
        batch.targets.flatten(1, 2)[scored],
    )
    assert torch.equal(
        take(batch.inputs, twins)[scored], batch.latents["factual"][:, 1:].flatten(1, 2)[scored]
    )
    assert ((batch.positions["query"] - twins == 2 * batch.latents["n"][:, None]) == scored).all()


def test_a_rollout_sees_only_the_start_and_its_own_predictions(random_model):
    task = LotkaVolterra(dim=2, n_min=4, n_max=6)
    model, batch = random_model(task), task.sample(3, n=5)
    mine = task.prompt(factual=batch.latents["factual"], start=batch.latents["start"])
    rollout = task.predict(lambda b: hooks.predict(model, b), mine)
    assert rollout.shape == (3, 4, 2, 2)
    assert torch.allclose(
        rollout, task.predict(lambda b: hooks.predict(model, b), batch), atol=1e-5
    )
    fed_back = batch.replace(inputs=torch.cat([batch.inputs[:, :13], rollout.flatten(1, 2)], 1))
    assert torch.allclose(hooks.predict(model, fed_back), rollout, atol=1e-4)
    with pytest.raises(InputError, match="choose n from 4 to 6"):
        task.prompt(factual=torch.ones(1, 9, 2, 2), start=torch.ones(1, 2, 2))
