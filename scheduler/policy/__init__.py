"""The scheduling rules. They read the state, plan on overlays, and act only by emitting events."""
