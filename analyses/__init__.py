"""Studies. Run `python -m analyses` to list them."""
