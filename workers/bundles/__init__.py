"""`admitq run --snapshot`. A bundle is the copy of a caller's folder, which Redis keeps for its jobs."""
