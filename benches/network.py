"""MinIO on loopback, behind a proxy that adds latency or holds the bandwidth."""

import asyncio
import contextlib
import multiprocessing
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(port: int) -> None:
    for _ in range(300):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Gives the port of a server with the bucket `bench`."""
    (folder / "bench").mkdir(parents=True)
    keys = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    quiet, port = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off"), free_port()
    command = ["minio", "server", str(folder), "--address", f"127.0.0.1:{port}"]
    with subprocess.Popen(
        command, env={**os.environ, **keys, **quiet}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_for(port)
            time.sleep(2)
            yield port
        finally:
            server.kill()


def _serve(port: int, upstream: int, latency: float, bytes_per_second: float) -> None:
    free_at = [0.0, 0.0]

    async def connect(client_in: asyncio.StreamReader, client_out: asyncio.StreamWriter) -> None:
        server_in, server_out = await asyncio.open_connection("127.0.0.1", upstream, limit=1 << 20)
        is_between_requests = True

        async def pump(source: asyncio.StreamReader, target: asyncio.StreamWriter, direction: int) -> None:
            nonlocal is_between_requests
            with contextlib.suppress(OSError), contextlib.closing(target):
                while data := await source.read(1 << 18):
                    delay, is_between_requests = latency * (direction == 0 and is_between_requests), direction == 1
                    # A few milliseconds of burst make up for sleeps that overshoot.
                    free_at[direction] = (
                        max(free_at[direction], time.monotonic() - 0.004) + len(data) / bytes_per_second
                    )
                    if (wait := max(delay, free_at[direction] - time.monotonic())) > 0:
                        await asyncio.sleep(wait)
                    target.write(data)
                    await target.drain()

        await asyncio.gather(pump(client_in, server_out, 0), pump(server_in, client_out, 1))

    async def main() -> None:
        await (await asyncio.start_server(connect, "127.0.0.1", port, limit=1 << 20)).serve_forever()

    asyncio.run(main())


@contextlib.contextmanager
def proxy(upstream: int, latency: float = 0, bits_per_second: float = float("inf")) -> Iterator[str]:
    """Gives an endpoint."""
    port = free_port()
    process = multiprocessing.get_context("spawn").Process(
        target=_serve, args=(port, upstream, latency, bits_per_second / 8)
    )
    process.start()
    try:
        wait_for(port)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
