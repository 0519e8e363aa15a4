"""A web service that counts the words of an upload, and streams its progress as server-sent events.

    pip install "fastapi>=0.118" uvicorn aiofiles
    python examples/service.py [PORT]
    curl --no-buffer --data-binary @README.md http://127.0.0.1:8000/words

The answer is some `progress` events, and then one `result` or `error`. All requests share one pool of warm
workers. If the client leaves, its job is cancelled and its upload removed.
"""

import asyncio
import json
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import aiofiles
import aiofiles.tempfile
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

import aiomr

LARGEST_UPLOAD = 1 << 30


def words(line):
    for word in line.lower().split():
        yield word, 1


def by_count(pair):
    word, count = pair
    yield "commonest", (count, word)


job = aiomr.Job(words, aiomr.Sum()) | aiomr.Job(by_count, aiomr.Top(20))


@asynccontextmanager
async def lifespan(app):
    async with aiomr.Pool() as pool:
        yield {"pool": pool}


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


async def submitted(request: Request, path: Annotated[Path, Depends(upload)]):
    running = request.state.pool.submit(job, path)
    try:
        yield running
    finally:
        running.cancel()  # which does nothing to a job that has ended
        with suppress(asyncio.CancelledError, aiomr.Error):
            await (await running).close()


def event(name, data):
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


async def events(running):
    async for progress in running.progress(interval=0.25):
        yield event("progress", asdict(progress))
    try:
        result = await running
    except aiomr.Error as error:
        yield event("error", str(error))
    else:
        commonest = (await result.to_dict()).get("commonest", [])
        yield event("result", {word: count for count, word in commonest})


@app.post("/words")
async def count_words(running: Annotated[aiomr.Running, Depends(submitted)]):
    return StreamingResponse(events(running), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
