name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      matrix:
        include:
          - {lens: "transformer-lens>=4,<5", tests: tests}
          - {lens: "transformer-lens==3.9.*", tests: tests/models tests/hooks}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          python -m venv .venv
          .venv/bin/pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
          .venv/bin/pip install "${{ matrix.lens }}"
      - run: make lint docs
        if: matrix.tests == 'tests'
      - uses: actions/upload-artifact@v4
        if: matrix.tests == 'tests'
        with:
          name: manual
          path: site
      - run: make test ARGS="${{ matrix.tests }}"
