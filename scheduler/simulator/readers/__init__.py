"""Files in: each kind of workload file as a scenario."""
