"""A web service that runs a job on each upload, and answers with server-sent events.

    pip install "fastapi>=0.118" uvicorn aiofiles
    python examples/service.py [PORT]
    curl --no-buffer --data-binary @README.md http://127.0.0.1:8000/lines
    curl --no-buffer --data-binary @README.md http://127.0.0.1:8000/words
    curl http://127.0.0.1:8000/status

`/lines` sends a `record` event for each line as soon as it is ready, and then `end`. `/words` sends `progress` events,
and then the commonest words as a `result`. If a job fails, the last event is an `error`.

All requests share one pool of warm workers. If a client leaves, its job is cancelled and its upload removed. On SIGTERM
or Ctrl-C the service takes no more requests, and gives those that it has some time to finish.
"""

import asyncio
import json
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import aiofiles
import aiofiles.tempfile
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

import aiomr

LARGEST_UPLOAD = 1 << 30
DRAIN_SECONDS = 20

logger = logging.getLogger("service")


def words(line):
    for word in line.lower().split():
        yield word, 1


def by_count(pair):
    word, count = pair
    yield "commonest", (count, word)


def measure(line):
    return {"words": len(line.split()), "characters": len(line)}


words_job = aiomr.Job(words, aiomr.Sum()) | aiomr.Job(by_count, aiomr.Top(20))
lines_job = aiomr.Map(measure)


@asynccontextmanager
async def lifespan(app):
    async with aiomr.Pool() as app.state.pool:
        yield


app = FastAPI(lifespan=lifespan)


async def upload(request: Request):
    """The body, in a file. What follows the `yield` of a dependency runs when the response ends, for any reason."""
    async with aiofiles.tempfile.TemporaryDirectory(prefix="upload-") as folder:
        path = Path(folder, "upload.txt")
        async with aiofiles.open(path, "wb") as file:
            try:
                async for chunk in request.stream():
                    if await file.tell() + len(chunk) > LARGEST_UPLOAD:
                        raise HTTPException(413, f"an upload may have at most {LARGEST_UPLOAD:,} bytes")
                    await file.write(chunk)
            except ClientDisconnect:
                raise HTTPException(400, "the upload was cut short") from None
        yield path


# The jobs are dependencies too, so that each has stopped before its upload is removed.


async def streamed(path: Annotated[Path, Depends(upload)]):
    async with aclosing(app.state.pool.stream(lines_job, path, name="lines")) as records:
        yield records


async def submitted(path: Annotated[Path, Depends(upload)]):
    running = app.state.pool.submit(words_job, path, name="words")
    try:
        yield running
    finally:
        running.cancel()  # which does nothing to a job that has ended
        with suppress(asyncio.CancelledError, aiomr.Error):
            await (await running).close()


def public_message(error):
    """Say what went wrong. An error's own text names the server's files and quotes its code, so that is only logged."""
    if isinstance(error, aiomr.PoolClosed):
        return "the service is shutting down; try again"
    logger.warning("a job failed", exc_info=error)
    if isinstance(error, aiomr.TaskFailed) and error.place:
        return f"the upload could not be processed at {error.place}"
    return "the upload could not be processed"


def respond(events):
    """Make a response of (name, data) pairs. Its status has been sent by the time a job fails, so that is an event."""

    def encode(name, data):
        return f"event: {name}\ndata: {json.dumps(data)}\n\n"

    async def body():
        try:
            async for name, data in events:
                yield encode(name, data)
        except aiomr.Error as error:
            yield encode("error", public_message(error))

    return StreamingResponse(body(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


@app.post("/lines")
async def measure_lines(records: Annotated[AsyncIterator, Depends(streamed)]):
    async def events():
        async for record in records:
            yield "record", record
        yield "end", None

    return respond(events())


@app.post("/words")
async def count_words(running: Annotated[aiomr.Running, Depends(submitted)]):
    async def events():
        async for progress in running.progress(interval=0.25):
            yield "progress", asdict(progress)
        commonest = (await (await running).to_dict()).get("commonest", [])
        yield "result", {word: count for count, word in commonest}

    return respond(events())


@app.get("/status")
async def status():
    return asdict(app.state.pool.status())


@app.exception_handler(aiomr.PoolClosed)
async def refuse(request, error):
    return JSONResponse({"detail": public_message(error)}, 503)


class Server(uvicorn.Server):
    async def shutdown(self, sockets=None):
        # uvicorn ends the lifespan only after the last response. Closing the pool meanwhile ends the responses of
        # the jobs that take too long, and their clients are told why.
        await asyncio.gather(app.state.pool.close(drain=DRAIN_SECONDS), super().shutdown(sockets))


def server(port):
    return Server(uvicorn.Config(app, "127.0.0.1", port, log_config=None, timeout_graceful_shutdown=DRAIN_SECONDS + 5))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has shut down
        server(int(sys.argv[1]) if sys.argv[1:] else 8000).run()
