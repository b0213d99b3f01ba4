"""What is worth a warning about the Redis server itself."""

from admitq.events.errors import UnavailableError
from admitq.events.store.link import FULL, Link


def server_warnings(link: Link) -> list[str]:
    try:
        lines = link.call("INFO").decode(errors="replace").splitlines()
    except UnavailableError:  # an ACL may forbid INFO
        return []
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    warnings = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        warnings.append(
            f"Redis's maxmemory-policy is {policy}, which can delete jobs and the log; set noeviction"
        )
    if 0 < int(info.get("maxmemory", 0)) <= int(info.get("used_memory", 0)):
        warnings.append(FULL)
    if int(info.get("redis_version", "7").partition(".")[0]) < 7:
        warnings.append(f"Redis {info['redis_version']} is too old; admitq needs 7.0 or later")
    return warnings
