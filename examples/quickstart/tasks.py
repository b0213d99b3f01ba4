"""The jobs. They are plain functions, in a module that the worker can import."""

from admitq import current_grant


def count_primes(below):
    found = sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, below))
    return f"{found} primes below {below}, counted on {current_grant().node}"
