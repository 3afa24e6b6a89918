"""moto's S3 in this process, behind a switch that fails one kind of request."""

import logging
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server


def kind_of(method, query):
    if "uploadId" in query:
        return {"PUT": "part", "POST": "completion"}.get(method)
    if method == "DELETE" or (method == "POST" and query.startswith("delete")):
        return "delete"
    return "put" if method == "PUT" else "list" if "list-type" in query else None


@dataclass
class Fault:
    kind: str | None = None  # "any" fails all requests
    starts_at: str = ""  # it begins with the first request that has this in its path or query
    times: float = 1
    status: str = "400 ExpiredToken"  # pyarrow's own retries leave this one to raymill
    begun: bool = False
    fired: int = 0


@dataclass
class Request:
    method: str
    path: str
    query: str
    sent: int = 0  # bytes


class Store:
    def __init__(self):
        self.fault, self.requests, self._app = Fault(), [], create_backend_app("s3")

    def __call__(self, environ, respond):
        self.requests.append(request := Request(*map(environ.get, ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING"))))
        request.sent = len(body := b"".join(self._answer(environ, respond)))
        return [body]

    def _answer(self, environ, respond):
        fault, query = self.fault, environ["QUERY_STRING"]
        fault.begun |= fault.starts_at in f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{query}"
        if not (fault.begun and fault.kind and fault.fired < fault.times):
            return self._app(environ, respond)
        if fault.kind not in ("any", kind_of(environ["REQUEST_METHOD"], query)):
            return self._app(environ, respond)
        fault.fired += 1
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond(fault.status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{fault.status[4:]}</Code><Message>injected</Message></Error>".encode()]


@contextmanager
def serve():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, store := Store(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield store, server.port
    finally:
        server.shutdown()
