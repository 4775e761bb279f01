"""`python -m cfinterp` is the `cfinterp` command."""

from cfinterp.cli import main

main()
