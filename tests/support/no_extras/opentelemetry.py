"""Hides the extra from a pool's processes. redis-py would import it, which slows each start by a quarter."""

raise ImportError("this pool has no OpenTelemetry")
