"""Finding how a site writes a variable, and steering or erasing it."""
