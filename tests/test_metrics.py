import pytest
import scipy.special
import scipy.stats
import torch
from sklearn.metrics import log_loss, mean_squared_error

from cfinterp import InputError, metrics
from cfinterp.devices import seeded
from cfinterp.tasks import Batch

LOGITS, CLEAN = torch.randn(2, 4, 3, generator=seeded("metrics"))
IDS = torch.tensor([0, 1, 2, 0])
CLASSES = Batch(inputs=IDS[:, None], read_at=0 * IDS, targets=IDS)
VALUES = CLASSES.replace(targets=CLEAN)


def test_metrics_equal_scipy_and_scikit_learn():
    clean, outputs = (scipy.special.softmax(each.double().numpy(), 1) for each in (CLEAN, LOGITS))
    assert metrics.kl(LOGITS, CLASSES.replace(clean_outputs=CLEAN)).tolist() == pytest.approx(
        scipy.stats.entropy(clean, outputs, axis=1), abs=1e-6
    )
    assert metrics.cross_entropy(LOGITS, CLASSES).mean().item() == pytest.approx(
        log_loss(IDS, outputs)
    )
    assert metrics.mse(LOGITS, VALUES).mean().item() == pytest.approx(
        mean_squared_error(CLEAN, LOGITS)
    )
    difference = metrics.logit_diff(LOGITS, CLASSES.replace(wrong_targets=IDS.roll(1)))
    assert torch.equal(difference, LOGITS[range(4), IDS] - LOGITS[range(4), IDS.roll(1)])


@pytest.mark.parametrize(
    ("metric", "batch", "message"),
    [
        (metrics.mse, CLASSES, "these are classes"),
        (metrics.cross_entropy, VALUES, "real values"),
        (metrics.kl, VALUES.replace(clean_outputs=CLEAN), "real values"),
        (metrics.kl, CLASSES, "clean_outputs"),
        (metrics.logit_diff, CLASSES, "a right and a wrong class"),
    ],
)
def test_a_metric_refuses_prompts_that_it_cannot_score(metric, batch, message):
    with pytest.raises(InputError, match=message):
        metric(LOGITS, batch)


def test_shapes_that_would_broadcast_and_ignored_labels_are_refused():
    ids, outputs = torch.zeros(3, 3, dtype=torch.long), torch.zeros(3, 3, 2)
    real = Batch(inputs=ids, read_at=ids[:, 0], targets=torch.ones(3, 1))
    classes = Batch(inputs=ids, read_at=ids, targets=torch.tensor([[-100, 1, 1]] * 3))
    for call, message in (
        (lambda: metrics.mse(outputs, real), "hooks.predict"),
        (lambda: metrics.mse(outputs[:, 0], real), r"shape \[3, 2\]"),
        (lambda: metrics.cross_entropy(outputs, classes), "-100"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    weighted = classes.replace(weights=(classes.targets >= 0).float())
    assert metrics.cross_entropy(outputs, weighted).exp().tolist() == pytest.approx([2] * 3)
