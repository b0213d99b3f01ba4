"""What the hash of a task's job holds as JSON, for those who never unpickle."""

import json

CALL_FIELD = "admitq_call"  # its function's name, args and kwargs
RESULT_FIELD = "admitq_result"
_RESULT_BYTES = 16 * 2**20


def result_fields(value: object) -> dict[str, bytes]:
    """Empty for a value that is not JSON, which also clears an earlier run's."""
    try:
        copy = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
    except Exception:  # a subclass of dict or list may raise anything
        copy = b""
    return {RESULT_FIELD: copy if len(copy) <= _RESULT_BYTES else b""}
