"""Make reports/NAME the stored result of the ablation study NAME."""

import json
import sys
from pathlib import Path

from analyses._comparison import STORED
from cfinterp.files import write_atomic, write_json

if __name__ == "__main__":
    report, stored = Path("reports") / sys.argv[1], STORED / sys.argv[1]
    provenance = json.loads((report / "results.json").read_bytes())["provenance"]
    write_atomic(stored / "errors.csv", (report / "errors.csv").read_bytes())
    write_json(stored / "provenance.json", provenance)
