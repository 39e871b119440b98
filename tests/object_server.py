"""moto's S3 server on loopback, which records requests and fails on demand. Nothing here reaches another host."""

import logging
import os
import threading
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pytest
from typer.testing import CliRunner

from outcrop.pipeline.cli.commands import app

KEY, SECRET = "AKIATESTINGTESTING00", "very/secret+testing"
REFUSED = b"<Error><Code>InvalidAccessKeyId</Code><Message>That key is not in our records.</Message></Error>"


def outcrop(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@contextmanager
def serving(application):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    (thread := threading.Thread(target=server.serve_forever, args=[0.01], daemon=True)).start()
    try:
        yield f"127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


def cut_off(body, environ):
    yield body[: len(body) // 2]
    environ["werkzeug.socket"].shutdown(2)


class S3:
    """A listing has `page` keys a page. `before(method, key)` sees each request, and returns "drop" to cut it off."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        self._moto, self.backend = create_backend_app("s3"), s3_backends["123456789012"]["aws"]
        self._lock = threading.Lock()

    def start_afresh(self):
        self.bucket, self.requests, self.sent = f"b{uuid4().hex[:8]}", [], 0
        self.before, self.page, self.url = lambda method, key: None, 1000, f"s3://{self.bucket}"
        self.backend.create_bucket(self.bucket, "us-east-1")

    def __call__(self, environ, start_response):
        from werkzeug.wrappers import Response

        method, key = environ["REQUEST_METHOD"], environ["PATH_INFO"].removeprefix(f"/{self.bucket}").lstrip("/")
        if "list-type" in environ["QUERY_STRING"]:
            method = "LIST"
            environ["QUERY_STRING"] += f"&max-keys={self.page}" * ("max-keys" not in environ["QUERY_STRING"])
        if KEY not in environ.get("HTTP_AUTHORIZATION", ""):
            return Response(REFUSED, 403)(environ, start_response)
        with self._lock:
            fault = self.before(method, key)
            if fault == "drop" and method == "PUT":
                raise ConnectionError
            response = Response.from_app(self._moto, environ, buffered=True)
            self.requests.append((method, key))
            self.sent += len(response.data) * (method == "GET")
        if fault == "drop":
            response.response = cut_off(response.data, environ)
        return response(environ, start_response)

    def put(self, key, data):
        self.backend.put_object(self.bucket, key, data)

    def put_folder(self, prefix, folder):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def get(self, key):
        return self.backend.get_object(self.bucket, key).value

    def delete(self, key):
        self.backend.delete_object(self.bucket, key)

    def listing(self):
        return sorted(self.backend.get_bucket(self.bucket).keys)

    def taken(self, *methods):
        """Return the keys of such requests since the last call."""
        requests, self.requests = self.requests, []
        return sorted(key for method, key in requests if method in methods)


@pytest.fixture(scope="session")
def s3_server():
    with serving(server := S3()) as server.address:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name in [
        name for name in os.environ if name.upper().startswith(("AWS_", "FSSPEC_")) or "PROXY" in name.upper()
    ]:
        monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": f"http://{s3_server.address}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # botocore waits seconds between its tries
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    s3_server.start_afresh()
    return s3_server
