"""What the workers run. A short sleep stands in for the call to a model."""

import asyncio
from datetime import UTC, datetime


async def summarize(text: str, words: int = 5) -> dict[str, str]:
    if not text.strip():
        raise ValueError("there is no text to summarize")
    await asyncio.sleep(0.2)
    return {"summary": " ".join(text.split()[:words])}


def digest() -> str:
    return f"the digest of {datetime.now(UTC):%H:%M:%S}"
