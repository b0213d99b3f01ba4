"""What happened and what it means: commands, events, state, and their storage in Redis."""
