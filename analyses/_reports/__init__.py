"""The words and figures that the studies' reports are made of."""
