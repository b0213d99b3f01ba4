"""What the agent forks: the guardian, and the job's process under it."""
