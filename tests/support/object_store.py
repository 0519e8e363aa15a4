"""A real S3-protocol server (moto's) on 127.0.0.1, behind a small proxy that misbehaves on request.

Tests use the `bucket` fixture. The environment names the proxy and holds dummy keys, so `bucket.url("a.txt")` works
as it is, also in workers and in child processes. `bucket.options` says the same as `storage_options`.

    def test_a_busy_store(bucket, pool):
        bucket.put("in/a.txt", b"a b\\n")
        bucket.fault("503", "GET", "in/a.txt", times=2)
        pool.run_sync(job, bucket.url("in"))
        assert bucket.count("GET", "in/a.txt") == 3
"""

import http.client
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote
from xml.etree import ElementTree

KEY, SECRET = "dummy-key-id", "dummy-secret-5ecre7"
_ERRORS = {"403": "AccessDenied", "bad key": "InvalidAccessKeyId", "500": "InternalError", "503": "SlowDown"}
_SERVE = """
import logging, os, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
logging.getLogger("werkzeug").setLevel(logging.ERROR)
app, one_at_a_time = create_backend_app("s3"), threading.Lock()
def serve(environ, respond):
    with one_at_a_time:  # moto's objects are not safe to share between threads
        return list(app(environ, respond))
server = make_server("127.0.0.1", 0, serve, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.port, flush=True)
sys.stdin.read()  # it ends when the tests do, however they end
os._exit(0)
"""


@dataclass
class Request:
    method: str
    target: str  # such as "/bucket/key?uploads", unquoted
    range: str | None = None
    size: int = 0  # of the answer's body
    copied: str = ""  # the source, if the request is for a copy

    def matches(self, method, pattern):
        return bool(re.fullmatch(method, self.method) and re.search(pattern, self.target))


@dataclass
class Fault:
    action: object
    method: str
    pattern: str
    times: float
    after: int
    hits: int = 0


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        store, body = self.server, self.read_body()
        request = Request(self.command, unquote(self.path), self.headers["Range"])
        request.copied = unquote(self.headers.get("x-amz-copy-source", ""))
        action = store.action_for(request)
        time.sleep(store.latency)
        if callable(action):
            action = action(request)
        if action == "drop":
            self.close_connection = True
            return
        if action in _ERRORS:
            status, headers = int(action) if action.isdigit() else 403, []
            answer = f"<Error><Code>{_ERRORS[action]}</Code><Message>{_ERRORS[action]}</Message></Error>".encode()
        else:
            passed = {k: v for k, v in self.headers.items() if k.lower() not in ("expect", "transfer-encoding")}
            status, headers, answer = store.send(self.command, self.path, body, passed)
        if action == "lose answer":
            self.close_connection = True
            return
        self.send_response_only(status)
        length = {name.lower(): value for name, value in headers}.get("content-length", len(answer))
        for name, value in headers:
            if name.lower() not in ("connection", "content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        if action == "cut":
            answer, self.close_connection = answer[: len(answer) // 2], True
        if self.command != "HEAD":
            request.size = len(answer)
            self.wfile.write(answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def read_body(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            raise ConnectionError("the client has gone")
        return body

    def log_message(self, *_):
        pass


class ObjectStore(ThreadingHTTPServer):
    """The proxy. Its port is reserved from the start, and refuses connections until `start` is called."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Relay, bind_and_activate=False)
        self.socket.bind(self.server_address)
        self.endpoint = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self._lock = threading.Lock()
        self.reset()

    def become_the_only_store(self):
        """Point this process and its children here, whatever account the machine is set up for."""
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=self.endpoint,
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            FSSPEC_CONFIG_DIR=os.devnull,
            no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
        )

    def start(self):
        self._moto = subprocess.Popen([sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._port = int(self._moto.stdout.readline())
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def stop(self):
        self.shutdown()
        with self._moto:
            self._moto.kill()

    def reset(self):
        self.faults, self.requests, self.latency = [], [], 0.0

    def action_for(self, request):
        with self._lock:
            self.requests.append(request)
            for fault in self.faults:
                if request.matches(fault.method, fault.pattern):
                    if fault.after:
                        fault.after -= 1
                    elif fault.hits < fault.times:
                        fault.hits += 1
                        return fault.action
        return None

    def send(self, method, target, body=b"", headers=None):
        """Ask the server directly, unseen by the faults and the counts."""
        signed = {"Authorization": f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/us-east-1/s3/aws4_request"}
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, target, body, headers or signed | {"Content-Type": "binary/octet-stream"})
            answer = connection.getresponse()
            return answer.status, answer.getheaders(), answer.read()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # killed workers hang up
            super().handle_error(request, address)

    def shutdown_request(self, request):
        with suppress(OSError):
            request.shutdown(socket.SHUT_RDWR)
        request.close()


class Bucket:
    """A new, empty bucket. Its own methods go straight to the server, so they meet no fault and are not counted."""

    def __init__(self, store):
        self.store, self.name = store, f"bucket-{uuid.uuid4().hex[:10]}"
        self.options = {"endpoint_url": store.endpoint, "key": KEY, "secret": SECRET}
        self._ask("PUT")

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        self._ask("PUT", key, body=data.encode() if isinstance(data, str) else data)
        return self.url(key)

    def get(self, key):
        return self._ask("GET", key)

    def delete(self, key):
        self._ask("DELETE", key)

    def keys(self, prefix=""):
        return self._keys_in(f"?list-type=2&max-keys=100000&prefix={quote(prefix)}")

    def contents(self, prefix=""):
        return {key.removeprefix(prefix): self.get(key) for key in self.keys(prefix)}

    def uploads(self):
        """The keys of the multipart uploads that have been begun, and neither completed nor aborted."""
        return self._keys_in("?uploads")

    def fault(self, action, method=".*", pattern="", *, times=1, after=0):
        """Misbehave on the next `times` requests whose method and target match, once `after` of them have passed.

        The action is "503", "500", "403", "bad key", "drop" (hang up at once), "cut" (hang up half way through the
        body), "lose answer" (do what is asked, then hang up), or a function of the Request that returns one of these
        or None. `times` may be `math.inf`. The Fault that is returned counts its `hits`.
        """
        self.store.faults.append(fault := Fault(action, method, pattern, times, after))
        return fault

    def delay(self, seconds):
        self.store.latency = seconds

    def requests(self, method=".*", pattern=""):
        return [each for each in self.store.requests if self.name in each.target and each.matches(method, pattern)]

    def count(self, method=".*", pattern=""):
        return len(self.requests(method, pattern))

    def _keys_in(self, query):
        return sorted(each.text for each in ElementTree.fromstring(self._ask("GET", query=query)).iterfind(".//{*}Key"))

    def _ask(self, method, key="", query="", body=b""):
        status, _, answer = self.store.send(method, f"/{self.name}{'/' * bool(key)}{quote(key)}{query}", body)
        assert status < 300, answer
        return answer
