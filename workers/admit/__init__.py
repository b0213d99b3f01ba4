"""The process that calls `admit()`: it holds grants with no node and no RQ."""
