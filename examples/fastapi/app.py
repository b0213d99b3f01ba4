"""A FastAPI application in front of a pool. examples/README.md says how to run it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import jobs
from fastapi import Body, FastAPI, Path, Query, Request, Response
from fastapi.responses import JSONResponse

import admitq

pool = admitq.AsyncClient()  # finds Redis by ADMITQ_URL
Text = Annotated[str, Body(embed=True)]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with pool:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/tenants/{tenant}/summaries", status_code=202)
async def start_summary(tenant: Annotated[str, Path(pattern="^[a-z0-9]+$")], text: Text) -> dict[str, str]:
    options = {"limits": [f"tenant/{tenant}", "vendor"], "tags": {"tenant": tenant}, "job_timeout": 60}
    return {"id": await pool.enqueue(jobs.summarize, text, queue="summaries", options=options)}


@app.get("/summaries/{job}")
async def read_summary(job: str, response: Response, wait: Annotated[float, Query(ge=0, le=60)] = 30) -> Any:
    try:
        return await pool.result(job, timeout=wait)
    except TimeoutError:
        response.status_code = 202
        return {"id": job}


@app.post("/chat")
async def chat(text: Text) -> dict[str, str]:
    """No job here: this process waits for a slot and its share of the rate, and does the work itself."""
    async with pool.admit("chat", resources={"slots": 1}, limits=["vendor"], max_wait=10) as grant:
        return {"server": grant.node} | await jobs.summarize(text)


@app.exception_handler(admitq.AdmitqError)
async def refuse(request: Request, error: Exception) -> Response:
    busy = isinstance(error, admitq.UnavailableError | admitq.WaitTimeoutError)
    # The first line alone: a job's traceback follows it.
    return JSONResponse({"error": str(error).splitlines()[0]}, 503 if busy else 422)
