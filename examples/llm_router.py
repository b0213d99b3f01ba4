"""An async router that keeps each conversation on the back end that has its prompt cached.

    admitq scheduler --config llm_router.toml
    python llm_router.py

Any number of routers can share the back ends, since the slots are counted in the pool.
"""

import asyncio
import uuid

from admitq import AsyncClient, WaitTimeoutError


async def complete(back_end: str, prompt: str) -> str:
    """Stands in for the HTTP call to a model server."""
    await asyncio.sleep(0.02)
    return f"{back_end} has read {len(prompt)} characters."


async def route(client: AsyncClient, conversation: str, prompt: str) -> tuple[str, str]:
    try:
        async with client.admit("chat", session=conversation, max_wait=60) as grant:
            return grant.node, await complete(grant.node, prompt)
    except WaitTimeoutError:
        return "nobody", "Every back end is busy."  # a web server would answer 503


async def converse(client: AsyncClient, user: int) -> None:
    conversation, prompt, back_ends = uuid.uuid4().hex, "", []
    for turn in range(4):
        prompt += f"Question {turn}?\n"
        back_end, answer = await route(client, conversation, prompt)
        prompt += f"{answer}\n"
        back_ends.append(back_end)
    print(f"user {user}:", *back_ends)


async def main() -> None:
    async with AsyncClient() as client:
        await asyncio.gather(*(converse(client, user) for user in range(8)))


if __name__ == "__main__":
    asyncio.run(main())
