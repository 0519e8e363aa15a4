"""The example service, under a real uvicorn on loopback."""

import asyncio
import json
import logging
import os
import socket
import tempfile
import threading
import time
from collections import Counter

import httpx
import psutil
import pytest
import uvicorn
from support.helpers import eventually

import aiomr
from examples import service


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(service.app, log_config=None))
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


async def events_for(client, body):
    response = await client.post("/words", content=body)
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


async def test_an_upload_that_is_not_text_gets_an_error_event(client):
    name, message = (await events_for(client, b"fine\n\xff\xfe\n"))[-1]
    assert name == "error"
    assert "line 2" in message


async def test_an_upload_past_the_limit_is_refused(client, monkeypatch):
    monkeypatch.setattr(service, "LARGEST_UPLOAD", 10)
    assert (await client.post("/words", content=b"a" * 11)).status_code == 413
    assert (await events_for(client, b"a" * 10))[-1] == ("result", {"a" * 10: 1})


async def test_the_job_is_cancelled_when_the_client_leaves(client, uploads, tmp_path, monkeypatch):
    mark = tmp_path / "worker"

    def stuck(line):
        os.symlink(str(os.getpid()), mark)
        time.sleep(600)

    with monkeypatch.context() as patch:
        patch.setattr(service, "job", aiomr.Job(stuck))
        async with client.stream("POST", "/words", content=b"a") as response:
            lines = response.aiter_lines()
            assert await anext(lines) == "event: progress"
            eventually(mark.is_symlink)
            worker = int(os.readlink(mark))
            assert psutil.pid_exists(worker)
            assert any(uploads.iterdir())

    eventually(lambda: not psutil.pid_exists(worker))
    assert (await events_for(client, b"still here"))[-1] == ("result", {"still": 1, "here": 1})


def test_half_an_upload_leaves_nothing_behind(address, uploads):
    with socket.create_connection(address) as connection:
        connection.sendall(b"POST /words HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\nhalf")
        eventually(lambda: any(uploads.iterdir()))
    eventually(lambda: not any(uploads.iterdir()))
