"""The agent's process: it keeps what runs on a machine equal to what the scheduler has granted."""
