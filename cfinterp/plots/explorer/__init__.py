"""The attention explorer: what it measures, and the page that shows it."""
