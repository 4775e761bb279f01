"""Make a report of an ablation study its stored result: store.py NAME [FOLDER, or reports/NAME]."""

import json
import sys
from pathlib import Path

import analyses
from cfinterp.commands import command
from cfinterp.errors import require, require_choice
from cfinterp.files import write_atomic

STORED = Path(analyses.__file__).parent / "stored"
MEASURED = ("errors", "mechanisms", "learning_rates")


def store(name: str, folder: Path) -> None:
    """Replace the study's stored tables by those of the report in `folder`."""
    require_choice("study", name, [each.name for each in STORED.iterdir()])
    remedy = (
        f"{folder} is not a report of `python -m analyses.{name} --scale quick`. Run that first."
    )
    require((folder / "results.json").is_file(), remedy)
    results, stored = json.loads((folder / "results.json").read_bytes()), STORED / name
    provenance, old = (
        results.get("provenance", {}),
        json.loads((stored / "provenance.json").read_bytes()),
    )
    models = [
        [key.rpartition("/")[0] for key in each.get("configs", ())] for each in (provenance, old)
    ]
    require(provenance.get("scale") == "quick" and models[0] == models[1], remedy)
    tables = {t: (folder / f"{t}.csv").read_bytes() for t in MEASURED if t in results["csv"]}
    for table in MEASURED:
        if table in tables:
            write_atomic(stored / f"{table}.csv", tables[table])
        else:
            (stored / f"{table}.csv").unlink(missing_ok=True)
    write_atomic(stored / "provenance.json", json.dumps(provenance, indent=2) + "\n")


if __name__ == "__main__":
    with command():
        require(len(sys.argv) in (2, 3), __doc__)
        store(sys.argv[1], Path(sys.argv[2]) if sys.argv[2:] else Path("reports") / sys.argv[1])
