"""Bounds on what users may send. docs/guarantees.md states them."""

NAME_CHARS = 200
COMMAND_BYTES = 16_384
CONFIG_BYTES = 4 * 1024 * 1024
BUNDLE_BYTES = 100 * 10**6  # the files of a folder's copy, before compression
MAP_ENTRIES = 32  # resources or labels of one job, node or queue
GANG_MEMBERS = 1024
ARRAY_JOBS = 100_000
AWAITED = 1000  # the ids that one job names in --after and --after-any
NODE_GPUS = 16_384
NODE_QUEUES = 256
AWAY_DRAINS = 1000  # plain drains of absent nodes that are remembered, so that their end is logged
QUARANTINE_AFTER = 100
USERS = 1000  # in one queue's list
QUEUE_DEPTH = 8
QUEUES = 250_000
DECLARED = 10_000  # the queues that a config names, and likewise its limits
TASKS = 10_000
RETRIES = 10_000
IDLE_QUEUES = 1000  # undeclared ones that stay listed
PRIORITY = 2**31 - 1
QUANTITY = 2**60
DURATION_MS = 100 * 365 * 86_400_000
RATE_COUNT = 1_000_000
RATE_COST = 10**12  # of a named limit
REMEMBERED_COMMANDS = 100_000
REMEMBERED_KINDS = 100_000  # of jobs, with their runtimes
