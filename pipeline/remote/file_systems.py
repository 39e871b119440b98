"""The fsspec file system of a URL, set up to give fresh answers and to fail soon."""

import os
from functools import lru_cache
from typing import Any

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.sizes import MIB
from outcrop.pipeline.base.urls import Url

BUCKETS = ("s3", "gs")  # they have no folders, and an upload appears whole
BLOCK = 8 * MIB
CONNECT_SECONDS, SILENT_SECONDS = 10, 30
CREDENTIALS = {
    "s3": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; for a public bucket, FSSPEC_S3_ANON=true",
    "gs": "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}


@lru_cache(maxsize=4)
def _buckets(protocol: str, _environment: frozenset[tuple[str, str]]) -> Any:
    """One is kept for as long as the variables that hold its credentials stay the same."""
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if protocol != "s3":
        return fsspec.filesystem(protocol, **options)
    # s3fs repeats botocore's tries. With the defaults of both, a silent server takes six minutes to give up on.
    tries = {"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 3))}
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    system = fsspec.filesystem(protocol, config_kwargs={"retries": tries} | configured, max_concurrency=1, **options)
    system.retries = 2
    return system


def forget_connections() -> None:
    """Let a program that goes on after a refusal look for credentials afresh."""
    _buckets.cache_clear()


def _http_options() -> dict[str, Any]:
    import aiohttp

    # By default, aiohttp ends every transfer after five minutes.
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS)
    return {"client_kwargs": {"timeout": timeout, "trust_env": True}, "use_listings_cache": False}


def connect(url: Url) -> tuple[Any, str]:
    """Return a file system, and the URL's path in it."""
    import fsspec

    if url.protocol in BUCKETS and not url.inside:
        if url.login or url.query:
            what = "credentials" if url.login else "query"
            raise InputError(f"{url}: such a URL takes no {what}. Give it plainly. {CREDENTIALS[url.protocol]}.")
        settings = frozenset(each for each in os.environ.items() if each[0].startswith(("AWS_", "GOOGLE_", "STORAGE_")))
        return _buckets(url.protocol, settings), url.place.rstrip("/")
    if url.is_http:
        fsspec.get_filesystem_class("http")  # which says what to install
        return fsspec.filesystem("http", **_http_options()), url.text
    if url.inside:  # an archive's index is read once for each file system
        in_s3 = isinstance(url.inside, Url) and url.inside.protocol == "s3"
        options = {"s3": {"default_block_size": BLOCK, "use_listings_cache": False}} if in_s3 else {}
        return fsspec.core.url_to_fs(url.text, skip_instance_cache=True, **options)
    system, path = fsspec.core.url_to_fs(url.text)
    system.invalidate_cache()
    return system, path
