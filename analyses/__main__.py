"""`python -m analyses` lists the studies, without importing any."""

import ast
import io
import sys
from pathlib import Path

if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="replace")
print("Studies. Run one as `python -m analyses.NAME`; add --help for its options.\n")
for path in sorted(Path(__file__).parent.glob("[!_]*.py")):
    summary = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
    print(f"  {path.stem:<24}{summary}")
