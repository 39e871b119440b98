"""What goes wrong with a remote file, as one message that repeats no credential."""

from collections.abc import Iterator
from contextlib import contextmanager

from outcrop.pipeline.base.errors import InputError, OutcropError
from outcrop.pipeline.base.urls import Url, redacted
from outcrop.pipeline.remote.file_systems import CREDENTIALS, forget_connections

EXTRAS = {"s3": "s3", "gs": "gcs"}
# The libraries are optional, so their exceptions are known by name.
NO_CREDENTIALS = {
    *("NoCredentialsError", "PartialCredentialsError", "CredentialRetrievalError", "ProfileNotFound"),
    *("TokenRetrievalError", "SSOError", "DefaultCredentialsError", "RefreshError"),
}
MALFORMED = {"ParamValidationError", "InvalidURL", "BadZipFile", "TarError", "NotImplementedError"}


class MissingError(InputError):
    """There is nothing at a URL."""


class ChangedError(InputError):
    """A remote file is no longer the version that was listed."""

    @classmethod
    def of(cls, url: Url) -> "ChangedError":
        return cls(f"{url} changed during the run. Run again once it is complete.")


class TransferError(OutcropError):
    """The server or the connection failed. Another try may work."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> object:
    """Return S3's code for an error, or else its HTTP status."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("Error", {}).get("Code")
    return getattr(error, "status", None) or getattr(error, "code", None)


def _last_link(url: Url) -> Url:
    return _last_link(url.inside) if isinstance(url.inside, Url) else url


def _explain(error: Exception, url: Url, verb: str) -> OutcropError:
    causes, server = list(_causes(error)), _last_link(url)
    kinds = {kind.__name__ for each in causes for kind in type(each).__mro__}
    statuses = set(map(_status, causes))
    # Over HTTP, fsspec reports every failure as a missing file.
    hidden = server.is_http and isinstance(error, FileNotFoundError) and error.__cause__
    said = str(shown := hidden or error) or type(shown).__name__
    for secret in url.secrets():
        said = said.replace(secret, "")
    start, said = f"cannot {verb} {url}", redacted(said).rstrip(". ")
    credentials = CREDENTIALS.get(server.protocol, "Check the credentials, and that they have not expired")
    if isinstance(error, ImportError):
        extra = EXTRAS.get(server.protocol)
        fix = f"its library is not installed. Run `pip install 'outcrop[{extra}]'`" if extra else said
        return InputError(f"{start}: {fix}.")
    if kinds & NO_CREDENTIALS:
        forget_connections()
        return InputError(f"{start}: no usable credentials were found ({said}). {credentials}.")
    if "PermissionError" in kinds or statuses & {401, 403, "400", "InvalidToken"} or said.startswith("Forbidden"):
        forget_connections()
        return InputError(f"{start}: access was refused ({said}). {credentials}.")
    if "NoSuchBucket" in statuses:
        return InputError(f"{start}: there is no bucket {server.parts[0]!r}. Check the URL, or create the bucket.")
    if statuses & {404, 410} or (isinstance(error, FileNotFoundError) and not hidden):
        what = f"{start}: its bucket or folder" if verb == "write" else url
        return MissingError(f"{what} does not exist. Check the URL.")
    if kinds & MALFORMED or (isinstance(error, ValueError | TypeError) and "ClientError" not in kinds):
        return InputError(f"{start}: {said.splitlines()[0].rstrip(':')}. Check the URL.")
    endpoint = " and AWS_ENDPOINT_URL" * (server.protocol == "s3")
    return TransferError(f"{start}: {said}. Check the connection{endpoint}, and run the same command again.")


@contextmanager
def explained(url: Url, verb: str = "read") -> Iterator[None]:
    """Put it around calls of fsspec alone: each back end has exceptions of its own, so all are taken."""
    try:
        yield
    except OutcropError:
        raise
    except Exception as error:
        raise _explain(error, url, verb) from None  # a traceback would show the library's own words
