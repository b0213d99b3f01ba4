"""Words out: a run as figures, tables and a page."""
