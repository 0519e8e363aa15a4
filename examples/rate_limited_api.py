"""Call a flaky, rate-limited HTTP API once for each record, from an async step.

    pip install httpx tenacity aiolimiter
    python examples/rate_limited_api.py [WORD...]

The script starts a stand-in for the API on loopback. tenacity retries a call that fails, and aiolimiter spaces the
calls out. A limiter cannot be shared between tasks, so three things keep the job as a whole to the rate:

- `max_workers` bounds how many tasks run at once, and each task takes that share of the rate.
- `setup()` makes a new limiter for each task, and a job may have many short tasks. So the limiter allows no burst,
  and starts with its one permit spent.
- A retry waits for the limiter like any other call.

This bounds one job. Jobs that run at the same time must divide the rate between them.
"""

import json
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx
import tenacity
from aiolimiter import AsyncLimiter

import aiomr

SAMPLE = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog"]
RATE = 20  # calls a second
WORKERS = 2


def is_temporary(error):
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in (429, 502, 503, 504)
    return isinstance(error, httpx.TransportError)


class LookUp:
    def __init__(self, url, rate):
        self.url, self.rate = url, rate

    async def setup(self):
        self.client = httpx.AsyncClient(trust_env=False)  # a proxy could not reach loopback
        self.limiter = AsyncLimiter(1, 1 / self.rate)
        await self.limiter.acquire()  # the task before this one may have made a call a moment ago

    @tenacity.retry(
        retry=tenacity.retry_if_exception(is_temporary),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=10),
        stop=tenacity.stop_after_attempt(8),
        reraise=True,
    )
    async def __call__(self, word):
        async with self.limiter:
            response = await self.client.get(self.url, params={"word": word})
        return word, response.raise_for_status().json()

    async def finish(self):
        await self.client.aclose()


def look_up(pool, url, words, **settings):
    """Yield each word with the API's answer, in order, as the answers arrive."""
    step = aiomr.Map(LookUp(url, RATE / WORKERS))
    # A task hands over its worker only when its open calls have ended, so few should be waiting for the limiter.
    return pool.stream_sync(step, aiomr.items(words), max_workers=WORKERS, concurrency=4, **settings)


class StandIn(BaseHTTPRequestHandler):
    """Answers with a word's length. It refuses calls beyond the rate, and fails the first call for some words."""

    def do_GET(self):
        [word] = parse_qs(urlsplit(self.path).query, keep_blank_values=True)["word"]
        with self.server.lock:
            self.server.times.append(now := time.monotonic())
            self.server.calls[word] += 1
            is_too_fast = sum(now - then < 1 for then in self.server.times) > RATE + WORKERS
            is_unlucky = self.server.calls[word] == 1 and len(word) % 2
        if is_too_fast:
            self.send_error(429)
        elif is_unlucky and len(word) > 3:
            self.close_connection = True
        elif is_unlucky:
            self.send_error(503)
        else:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"length": len(word)}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.lock, server.times, server.calls = threading.Lock(), [], Counter()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    with stand_in() as api, aiomr.Pool(workers=WORKERS) as pool:
        for answer in look_up(pool, api.url, sys.argv[1:] or SAMPLE):
            print(answer)
