"""Speed against peers. Run one as `python -m benchmarks.NAME` while nothing else runs."""
