"""Real S3 servers on loopback, and a proxy that breaks what passes through it."""

import contextlib
import http.client
import json
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

# It chooses its own port, since another worker could take one that we chose while it starts.
_MOTO = """
import threading
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
threading.Event().wait()
"""


def wait_until_listening(endpoint):
    deadline = time.monotonic() + 60
    while True:
        try:
            return socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)).close()
        except ConnectionRefusedError:
            assert time.monotonic() < deadline, f"nothing listens at {endpoint}"
            time.sleep(0.1)


@contextlib.contextmanager
def moto_server():
    """Yields its endpoint and its process."""
    command = [sys.executable, "-c", _MOTO]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}", process
        finally:
            process.kill()


def google_key(endpoint):
    key = {"gcs_base_url": endpoint, "disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
    return json.dumps(key)


def s3_client(endpoint):
    import boto3

    credentials = {"aws_access_key_id": "dummy-id", "aws_secret_access_key": "dummy-secret-value"}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **credentials)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        body = self.receive(int(self.headers.get("Content-Length") or 0))
        proxy.requests.append((self.command, self.path, self.headers.get("Range")))
        fault = proxy.fault(self.command, self.path)
        time.sleep(proxy.latency)
        if fault == "stall":
            proxy.closing.wait()
        if fault in ("stall", "reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif isinstance(fault, int):
            self.answer(fault, {}, b"<Error><AWSAccessKeyId>dummy-id</AWSAccessKeyId>dummy-secret-value</Error>")
        elif fault == "unanswered":
            proxy.limit(self, body, lambda: self.ask_upstream(body))
            self.close_connection = True
        else:
            self.answer(*proxy.limit(self, body, lambda: self.ask_upstream(body)), cut=fault == "cut")

    def receive(self, size):
        body, proxy = bytearray(), self.server
        while len(body) < size:
            if not (piece := self.rfile.read(min(size - len(body), 65536))):
                raise ConnectionAbortedError
            body += piece
            if proxy.bytes_per_second:
                with proxy.link:
                    proxy.link_free_at = max(proxy.link_free_at, time.monotonic()) + len(piece) / proxy.bytes_per_second
                time.sleep(max(proxy.link_free_at - time.monotonic() - 0.005, 0))
        return body

    def ask_upstream(self, body):
        headers = dict(self.headers)
        # What GCS's XML API spells differently from S3's, as far as obstore uses it.
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["If-None-Match"] = "*"
        if headers.get("authorization", "").startswith("Bearer"):
            del headers["authorization"]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            return reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read()

    def answer(self, status, headers, body, cut=False):
        self.send_response_only(status)
        if self.command != "HEAD" or "content-length" not in headers:
            headers["content-length"] = str(len(body))
        for name, value in headers.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(ThreadingHTTPServer):
    """`fault` gives, for a method and a path: None, "reset", "stall", "cut", "unanswered" or a status.

    `limit` is one of `limits.py`. All requests' bodies share a link of `bytes_per_second`.
    """

    request_queue_size = 128

    def __init__(self, upstream, latency=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.latency = urlsplit(upstream).port, latency
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.closing = [], threading.Event()
        self.fault = lambda method, path: None
        self.limit = lambda request, body, forward: forward()
        self.bytes_per_second, self.link, self.link_free_at = None, threading.Lock(), 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients that have been killed hang up."""

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()
