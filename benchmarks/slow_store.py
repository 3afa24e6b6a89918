"""moto's S3 on loopback, in a process of its own, behind a layer that delays each request by 30 ms and counts it."""

import logging
import multiprocessing
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DELAY, BUCKET = 0.03, "s3://bench"


def _serve(port: int, counts: Any, ready: Any) -> None:
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    app = create_backend_app("s3")

    def delayed(environ: dict[str, Any], respond: Any) -> list[bytes]:
        time.sleep(DELAY)
        body = b"".join(app(environ, respond))
        if log := os.environ.get("BENCHMARK_REQUESTS"):
            with open(log, "a") as file:
                print(environ["REQUEST_METHOD"], environ["RAW_URI"], len(body), file=file)
        with counts.get_lock():
            counts[0] += 1
            counts[1] += len(body)
        return [body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", port, delayed, threaded=True)
    ready.set()
    server.serve_forever()


@contextmanager
def serve() -> Iterator[Any]:
    """Points this process and its children at the store. Gives the counts of requests and of bytes sent."""
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    context = multiprocessing.get_context("spawn")
    counts, ready = context.Array("q", 2), context.Event()
    (server := context.Process(target=_serve, args=(port, counts, ready))).start()
    try:
        ready.wait()
        boto3.client("s3").create_bucket(Bucket=BUCKET.removeprefix("s3://"))
        yield counts
    finally:
        server.terminate()


def upload(folder: Path, name: str) -> str:
    from raymill import storage

    storage.copy_folder(str(folder), location := f"{BUCKET}/{name}")
    return location
