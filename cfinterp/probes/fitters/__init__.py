"""The kinds of probe, each fitted for many sites and labellings at once."""
