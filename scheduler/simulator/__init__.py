"""The same core on a virtual clock, with no Redis."""
