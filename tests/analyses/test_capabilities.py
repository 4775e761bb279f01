import numpy as np
import pytest

from analyses import capabilities as study
from cfinterp import capabilities


@pytest.mark.parametrize(
    ("bases", "verdict"), [(4, "The bases share a hierarchy"), (1, "A hierarchy is not shown")]
)
def test_a_data_frame_gets_the_verdict_that_its_truth_calls_for(bases, verdict):
    table = capabilities.synthetic(1600 // bases, bases).table
    table = table.assign(base=np.repeat(list("abcd"), 400), flops=1e21)
    report = study.analyse(table, resamples=10)
    assert report.findings[0].startswith(verdict) and report.results["supported"] == (bases == 4)
    assert report.results["skipped_columns"] == {"flops": "metadata"}
    assert ("do not read these as causal" in report._repr_html_()) == (bases == 1)
