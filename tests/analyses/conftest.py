import importlib
import json

import pandas as pd
import pytest


class Result:
    def __init__(self, folder):
        self.folder, self.figures = folder, json.loads((folder / "results.json").read_text())
        self.words = " ".join(self.figures["findings"] + self.figures["warnings"])

    def __getitem__(self, name):
        return pd.read_csv(self.folder / f"{name}.csv")


@pytest.fixture
def study(tmp_path):
    """Runs a study's command and reads back what it wrote."""

    def run(name, *arguments):
        folder = tmp_path / name
        importlib.import_module(f"analyses.{name}").main(
            [*map(str, arguments), "--out", str(folder)]
        )
        return Result(folder)

    return run
