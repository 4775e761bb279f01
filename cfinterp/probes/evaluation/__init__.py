"""From fitted probes to the table of held-out scores."""
