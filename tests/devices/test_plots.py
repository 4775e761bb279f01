import torch

import cfinterp
from cfinterp import plots


def test_the_explorer_measures_a_model_on_another_device(emulated, random_model):
    task = cfinterp.tasks.Regression(n_max=3)
    model, batch = random_model(task, n_layers=1), task.sample(32, n=3)
    expected = plots.attention_explorer(model, batch, shown=1)._content()["choices"][0]["sliders"]
    found = plots.attention_explorer(model.to(emulated), batch.to(emulated), shown=1)._content()
    for theirs, ours in zip(expected, found["choices"][0]["sliders"], strict=True):
        assert torch.allclose(
            torch.tensor(theirs["ablated"]), torch.tensor(ours["ablated"]), atol=0.01
        )
