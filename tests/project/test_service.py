"""The example service, under a real uvicorn on loopback."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter

import httpx
import psutil
import pytest
from support.helpers import ENV, ROOT, eventually

import aiomr
from examples import service


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = service.server(0)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            yield listener.getsockname()
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
async def client(address, uploads):
    async with httpx.AsyncClient(base_url="http://{}:{}".format(*address), trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def uploads(tmp_path, monkeypatch, caplog):
    """The folder for uploads. Every test must leave it empty, and the server's log free of errors."""
    (folder := tmp_path / "uploads").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    eventually(lambda: not any(folder.iterdir()))
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


async def events_for(client, body, path="/words"):
    response = await client.post(path, content=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    blocks = [block.split("\n") for block in response.text.removesuffix("\n\n").split("\n\n")]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in blocks]


async def test_concurrent_uploads_each_get_progress_and_then_their_own_result(client):
    texts = [f"é w{number} w{number}\r\nb b b\n" * number for number in range(6)]
    answers = await asyncio.gather(*(events_for(client, text.encode()) for text in texts))
    for text, (*progress, last) in zip(texts, answers):
        assert last == ("result", Counter(text.split()))
        assert {name for name, _ in progress} == {"progress"}
        fractions = [data["fraction"] for _, data in progress]
        assert fractions == sorted(fractions)
        assert fractions[-1] == 1


async def test_each_line_gets_a_record_in_order(client):
    lines = ["é " * (number % 7) for number in range(500)]
    expected = [("record", {"words": len(line.split()), "characters": len(line)}) for line in lines]
    assert await events_for(client, "\n".join(lines).encode(), "/lines") == [*expected, ("end", None)]


@pytest.mark.parametrize("path", ["/words", "/lines"])
async def test_an_error_names_the_line_and_only_the_log_names_the_file(client, uploads, caplog, path):
    name, message = (await events_for(client, b"fine\n\xff\xfe\n", path))[-1]
    assert name == "error"
    assert "line 2" in message and "/" not in message and "upload.txt" not in message
    assert str(uploads) in caplog.text


async def test_an_upload_past_the_limit_is_refused(client, monkeypatch):
    monkeypatch.setattr(service, "LARGEST_UPLOAD", 10)
    assert (await client.post("/words", content=b"a" * 11)).status_code == 413
    assert (await events_for(client, b"a" * 10))[-1] == ("result", {"a" * 10: 1})


@pytest.mark.parametrize("name", ["words", "lines"])
async def test_the_job_is_cancelled_when_the_client_leaves(client, uploads, tmp_path, monkeypatch, name):
    mark = tmp_path / "worker"

    def stuck(line):
        os.symlink(str(os.getpid()), mark)
        time.sleep(600)

    with monkeypatch.context() as patch:
        patch.setattr(service, f"{name}_job", aiomr.Job(stuck))
        async with client.stream("POST", f"/{name}", content=b"a"):
            eventually(mark.is_symlink)
            worker = int(os.readlink(mark))
            assert psutil.pid_exists(worker)
            assert any(uploads.iterdir())
            assert [job["name"] for job in (await client.get("/status")).json()["jobs"]] == [name]

    eventually(lambda: not psutil.pid_exists(worker))
    assert (await events_for(client, b"still here"))[-1] == ("result", {"still": 1, "here": 1})


def test_half_an_upload_leaves_nothing_behind(address, uploads):
    with socket.create_connection(address) as connection:
        connection.sendall(b"POST /words HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\nhalf")
        eventually(lambda: any(uploads.iterdir()))
    eventually(lambda: not any(uploads.iterdir()))


GATED_SERVICE = """
import os, socket, sys, time
import aiomr
from examples import service

def gated(line):
    while line != "free" and not os.path.exists(line):
        time.sleep(0.01)
    return line

async def close(drain, close=aiomr.Pool.close):
    # The test says when the time for draining is over, so that a busy machine cannot run out of it.
    assert drain == service.DRAIN_SECONDS
    draining = service.asyncio.create_task(close(service.app.state.pool, drain=3600))
    await service.asyncio.to_thread(gated, "overdue")
    await close(service.app.state.pool)
    await draining

class Pool(aiomr.Pool):
    def __init__(self):
        super().__init__(workers=2, scratch=".")

    def stream(self, job, path, **settings):
        return super().stream(job, path, split_size=1, speculation=False, **settings)

    async def close(self, drain=0):
        await (close(drain) if drain else super().close())

aiomr.Pool, service.lines_job = Pool, aiomr.Map(gated)
service.server(0).run([socket.socket(fileno=int(sys.argv[1]))])
"""


async def test_records_arrive_early_and_sigterm_drains_and_then_tells_the_rest(tmp_path):
    async def rest(lines):
        return [line async for line in lines if line]

    def is_refusing():
        with socket.socket() as probe:
            return probe.connect_ex(address) != 0

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, command = listener.getsockname(), [sys.executable, "-c", GATED_SERVICE, str(listener.fileno())]
        env = ENV | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
        process = subprocess.Popen(command, cwd=tmp_path, env=env, pass_fds=[listener.fileno()])
    try:
        async with (
            httpx.AsyncClient(base_url="http://{}:{}".format(*address), trust_env=False, timeout=60) as client,
            client.stream("POST", "/lines", content=b"free\nsoon") as short,
            client.stream("POST", "/lines", content=b"free\nnever") as long,
        ):
            short, long = short.aiter_lines(), long.aiter_lines()
            assert [await anext(short), await anext(long)] == ["event: record"] * 2
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGTERM)
            eventually(is_refusing)
            (tmp_path / "soon").touch()
            assert (await rest(short))[1:] == ["event: record", 'data: "soon"', "event: end", "data: null"]
            (tmp_path / "overdue").touch()
            assert (await rest(long))[1:] == ["event: error", 'data: "the service is shutting down; try again"']
        assert process.wait(60) == -signal.SIGTERM
    finally:
        process.kill()
        process.wait()
    assert not any(child.is_running() for child in children)
    assert {path.name for path in tmp_path.iterdir()} == {"soon", "overdue"}
