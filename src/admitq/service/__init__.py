"""A scheduler's process: the projector, with the upkeep and the retention beside it."""
