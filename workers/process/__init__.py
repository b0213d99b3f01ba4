"""All that runs after the agent's fork: the guardian, and the job's process under it."""
