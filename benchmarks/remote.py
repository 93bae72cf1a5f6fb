"""MinIO on loopback, behind a proxy that adds latency. Needs `minio` on PATH."""

import asyncio
import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time

from jaxcache_cli.store.opening import open_entries
from jaxcache_cli.store.remote import Remote
from tests.servers import s3_client, wait_until_listening

from .caches import build
from .measuring import JAXCACHE, timed
from .programs import TINY_FUNCTIONS, Side

LATENCY = 0.02
ENTRIES = 1000
URL = "s3://bench/jax"


def _delay(listener, upstream_port):
    async def copy(reader, writer, latency):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                await asyncio.sleep(latency)
                writer.write(data)

    async def relay(reader, writer):
        upstream = await asyncio.open_connection("127.0.0.1", upstream_port)
        await asyncio.gather(copy(reader, upstream[1], LATENCY), copy(upstream[0], writer, 0))

    async def serve():
        await (await asyncio.start_server(relay, sock=listener, backlog=256)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def _slow_minio(bench):
    """Yields the direct endpoint and the slow one."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    os.environ.update(AWS_ACCESS_KEY_ID="dummy-id", AWS_SECRET_ACCESS_KEY="dummy-secret-value", AWS_REGION="us-east-1")
    settings = {
        "MINIO_ROOT_USER": "dummy-id",
        "MINIO_ROOT_PASSWORD": "dummy-secret-value",
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    shutil.rmtree(data := bench.root / "minio", ignore_errors=True)
    command = [
        "minio",
        "server",
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        data / ".certs",
        data / "data",
    ]
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    proxy = multiprocessing.get_context("spawn").Process(target=_delay, args=(listener, port), daemon=True)
    with (
        listener,
        subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as minio,
    ):
        try:
            proxy.start()
            wait_until_listening(direct := f"http://127.0.0.1:{port}")
            yield direct, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            minio.kill()
            proxy.kill()


def _has_minio():
    if not (found := shutil.which("minio")):
        print("The remote rows need `minio` on PATH, and were skipped.", file=sys.stderr)
    return found


def measure_new_machine(bench):
    if not _has_minio():
        return
    (tiny := bench.root / "tiny.py").write_text(TINY_FUNCTIONS)
    program, remote = Side(bench, [JAXCACHE, "run", "--", sys.executable, tiny], name="run"), {"JAXCACHE_REMOTE": URL}
    with _slow_minio(bench) as (direct, slow):
        s3_client(direct).create_bucket(Bucket="bench")
        os.environ["AWS_ENDPOINT_URL"] = slow
        sides = [lambda way=way: program.cold(remote | {"JAXCACHE_LOAD_AHEAD": way}).seconds for way in "10"]
        bench.compare("100 one-line functions, all from a remote 20 ms away", "`--no-load-ahead`", *sides)
    assert len(program.results) == 1


def measure(bench):
    if not _has_minio():
        return
    with _slow_minio(bench) as (direct, slow):
        s3_client(direct).create_bucket(Bucket="bench")
        os.environ["AWS_ENDPOINT_URL"] = direct
        timed(JAXCACHE, "push", URL, "-d", build(bench.root, ENTRIES, hooked=True, name="pushed"))()
        os.environ["AWS_ENDPOINT_URL"] = slow

        def one_by_one():
            started, remote = time.perf_counter(), open_entries(URL)
            for entry in remote.scan():
                remote.store.read(entry.name), remote.record(entry.key)
            return time.perf_counter() - started

        def listing():
            started, remote = time.perf_counter(), Remote(URL)
            remote.list_keys(), remote.list_aliases()
            return time.perf_counter() - started

        pulled = bench.root / "pulled"
        pull = timed(
            JAXCACHE,
            "pull",
            URL,
            "--codec",
            "zstd",
            "-d",
            pulled,
            before=lambda: shutil.rmtree(pulled, ignore_errors=True),
        )
        ours, theirs, listed = bench.best(pull, one_by_one, listing)
        bench.row(
            f"`pull` of {ENTRIES:,} recorded entries, 20 ms away", "fetching them one by one", ours, theirs, faster=10
        )
        print(f"Listing {ENTRIES:,} entries and their aliases took {listed:.2f} s.", file=sys.stderr)
