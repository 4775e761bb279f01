import pytest
import torch

from cfinterp import InputError, hooks, probes
from cfinterp.devices import seeded
from cfinterp.tasks import Regression

TASK = Regression(dim=2, n_max=7, groups=2, curriculum=False)


@pytest.mark.parametrize("kind", ["lstm", "gru", "elman"])
def test_a_branched_query_equals_the_ordinary_prompt(random_model, kind):
    model, packed = random_model(TASK, kind=kind), TASK.training_batch(1, seeded(0), 1.0)
    outputs = model.fused(packed)[0]
    for at, output in zip(packed.read_at[0], outputs, strict=True):
        n, values = packed.position_ids[0, at] // 2, packed.inputs
        z = packed.token_ids[:, at - 1] - 3
        alone = TASK.prompt(
            x=values[:, : 2 * n : 2], y=values[:, 1 : 2 * n : 2], z=z, x_cf=values[:, at]
        )
        assert torch.allclose(hooks.predict(model, alone)[0], output, atol=1e-4)
    assert not torch.allclose(outputs[0], outputs[-1], atol=1e-3)


def test_hidden_states_are_hooked_and_can_be_probed(random_model):
    model, batch = random_model(TASK, kind="gru"), TASK.sample(300, n=4)
    _, cache = model.run_with_cache(batch)
    assert torch.allclose(cache["resid_post", 1], model.fused.blocks[1](cache["resid_post", 0])[0])
    table = probes.fit(
        hooks.collect(model, batch, "resid_post", "query"), {"x_cf": batch.latents["x_cf"]}
    )
    assert table["score"].max() > 0.7 > table["control"].max()
    with pytest.raises(InputError, match="no heads"):
        hooks.head_scores(model, batch)
