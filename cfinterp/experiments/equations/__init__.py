"""Reading a model's algorithm off swaps of whole sites."""
