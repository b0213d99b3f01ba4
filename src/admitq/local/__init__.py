"""A pool on this machine, for `up`, `demo` and tests."""
