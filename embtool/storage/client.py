"""The requests to a bucket, and their failures in plain words. obstore is imported on use.

A key is its URL as a path, such as `gs:/bucket/a/b`, so keys of different buckets never meet.
"""

import concurrent.futures
import contextlib
import errno
import functools
import os
import re
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar, TypeVar

from embtool.errors import BadInput, SourceChanged
from embtool.storage import credentials
from embtool.storage.blobs import Bytes
from embtool.storage.interface import Info, Key
from embtool.units import MIB

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta, PutMode, PutResult, UpdateVersion
    from obstore.store import ClientConfig, GCSStore, RetryConfig, S3Store

Result = TypeVar("Result")
REQUESTS_AT_ONCE = 32
_BYTES_AT_ONCE = 96 * MIB  # Of all uploads, though each may always send two parts.
_BACKGROUND = threading.Semaphore(REQUESTS_AT_ONCE // 2)
_WRITER = "embtool-write"  # The metadata by which a writer knows its own object.
RETRY: "RetryConfig" = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
# The default of 30 seconds fails large parts on a slow line. Only a user's own endpoint has http.
_OPTIONS: "ClientConfig" = {"timeout": "2m", "allow_http": True}
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_ASKED_FOR_CREDENTIALS = re.compile(
    r"token request|TokenRequest|computeMetadata|latest/api/token|latest/meta-data|[Cc]redential"
)
_HOW_TO_SIGN_IN = {
    "gs:": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    "s3:": "Sign in to the profile in AWS_PROFILE, or set AWS_ACCESS_KEY_ID and its secret",
}


class OutOfRange(OSError):
    """A read began beyond the end of its object."""


def url_of(key: Key) -> str:
    return str(key).replace(":/", "://", 1)


@functools.cache
def _connect(scheme: str, bucket: str) -> "GCSStore | S3Store":
    """obstore takes its other settings from the environment."""
    from obstore.store import GCSStore, S3Store

    if scheme == "s3:":
        aws = credentials.aws_provider()
        return S3Store(bucket, credential_provider=aws, retry_config=RETRY, client_options=_OPTIONS)
    emulator = credentials.gcs_emulator()
    return GCSStore(
        bucket,
        config=emulator,
        credential_provider=None if emulator else credentials.google_provider(),
        retry_config=RETRY,
        client_options=_OPTIONS,
    )


@contextlib.contextmanager
def _request(key: Key) -> Iterator[tuple["GCSStore | S3Store", str]]:
    """Gives the bucket and the name in it. The library's own words may quote credentials."""
    from obstore.exceptions import BaseError

    try:
        yield _connect(*key.parts[:2]), "/".join(key.parts[2:])
    except (BaseError, OSError, ValueError) as error:
        raise _explained(error, key) from None


def _explained(error: Exception, key: Key) -> Exception:
    from obstore import exceptions

    url, text = url_of(key), str(error)
    status = int(found[1]) if (found := _STATUS.search(text)) else None
    code = found[1] if (found := _CODE.search(text)) else None
    answer = " ".join(str(part) for part in (status, code) if part)
    bucket, sign_in = url_of(Key(*key.parts[:2])), _HOW_TO_SIGN_IN[key.parts[0]]
    if code == "NoSuchBucket":
        return BadInput(f"the bucket {bucket} does not exist.")
    # obstore calls a provider's failure unauthenticated too, but no service has answered that.
    is_denied = status is not None and isinstance(
        error, exceptions.UnauthenticatedError | exceptions.PermissionDeniedError
    )
    if not (code or is_denied) and _ASKED_FOR_CREDENTIALS.search(
        text.replace("/".join(key.parts[2:]), "")
    ):
        return PermissionError(errno.EACCES, f"found no credentials that work. {sign_in}", bucket)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    if status in (401, 403):
        remedy = "Check the credentials, and what they may do in this bucket"
        return PermissionError(errno.EACCES, f"the request was denied ({answer}). {remedy}", url)
    if status == 416:
        return OutOfRange(errno.EIO, "it is shorter than expected", url)
    if "redirect without LOCATION" in text or code == "AuthorizationHeaderMalformed":
        return BadInput(f"{url} is in another region. Set AWS_REGION to the bucket's.")
    if isinstance(error, ValueError | exceptions.InvalidPathError) or "InvalidPath" in text:
        return BadInput(f"{url} is or holds a name with `//`, `..` or a control character.")
    if status:
        return OSError(errno.EIO, f"the service answered {answer}", url)
    return OSError(errno.EIO, "the service gave no whole answer. Check the network", url)


def tag_of(version: "ObjectMeta | UpdateVersion") -> str:
    return (version["e_tag"] or "").strip('"')


def _version(meta: "ObjectMeta | PutResult") -> "UpdateVersion":
    """GCS takes conditions on the generation, which is `version`, and S3 on the ETag."""
    version: UpdateVersion = {"e_tag": meta["e_tag"]}
    if meta["version"]:
        version["version"] = meta["version"]
    return version


def _info(meta: "ObjectMeta") -> Info:
    """Fractions of a second are dropped, since only listings give them."""
    modified = int(meta["last_modified"].timestamp()) * 10**9
    return Info("file", meta["size"], modified, tag_of(meta))


def head(key: Key) -> Info | None:
    with contextlib.suppress(FileNotFoundError), _request(key) as (bucket, name):
        return _info(bucket.head(name))
    return None


def get(key: Key, span: tuple[int, int] | None = None, tag: str | None = None) -> memoryview:
    """The object, or as much of a span as it has. With a `tag`, only that version of it."""
    options: GetOptions = {"range": span} if span else {}
    if tag:
        options["if_match"] = f'"{tag}"'
    try:
        with _request(key) as (bucket, name):
            return memoryview(bucket.get(name, options=options).buffer())
    except (FileExistsError, FileNotFoundError):
        if tag:
            raise SourceChanged(url_of(key)) from None
        raise
    except OutOfRange:
        return memoryview(b"")


def version_of(key: Key) -> tuple["UpdateVersion", Info, str | None] | None:
    """What a conditional `put` needs, what `head` gives, and the writer's token."""
    with contextlib.suppress(FileNotFoundError), _request(key) as (bucket, name):
        found = bucket.get(name, options={"head": True})
        return _version(found.meta), _info(found.meta), found.attributes.get(_WRITER)
    return None


def _own_version(key: Key, token: str, error: OSError) -> "UpdateVersion":
    """After a lost reply the library tries again, and may be refused because of its own write."""
    found = None if isinstance(error, PermissionError) else version_of(key)
    if found is None or found[2] != token:
        raise error
    return found[0]


def put(key: Key, data: Bytes, mode: "PutMode" = "overwrite") -> "UpdateVersion":
    """Write an object in one request. Raises FileExistsError if the condition in `mode` fails."""
    token = secrets.token_hex(8)
    try:
        with _request(key) as (bucket, name):
            done = bucket.put(
                name, data, mode=mode, use_multipart=False, attributes={_WRITER: token}
            )
            return _version(done)
    except OSError as error:
        return _own_version(key, token, error)


class Parts:
    """An object that is sent front to back in parts. It appears only once it is completed."""

    _open: ClassVar["weakref.WeakSet[Parts]"] = weakref.WeakSet()

    def __init__(self, key: Key, part_bytes: int) -> None:
        import obstore

        self._open.add(self)
        self._key, self._token = key, secrets.token_hex(8)
        with _request(key) as (bucket, name):
            self._writer = obstore.open_writer(
                bucket,
                name,
                attributes={_WRITER: self._token},
                buffer_size=part_bytes,
                max_concurrency=max(2, _BYTES_AT_ONCE // part_bytes // len(self._open)),
            )

    def append(self, data: Bytes) -> None:
        with _request(self._key):
            self._writer.write(data)

    def complete(self) -> "UpdateVersion":
        failure = OSError(errno.EIO, "something else replaced it at once", url_of(self._key))
        try:
            with _request(self._key):
                self._writer.close()
        except OSError as error:
            failure = error
        return _own_version(self._key, self._token, failure)


def _key_in(folder: Key, name: str) -> Key:
    return Key(*folder.parts[:2], name)


def list_folder(key: Key) -> dict[str, Info]:
    """What is directly in a folder. Some tools store an empty object named like the folder."""
    with _request(key) as (bucket, name):
        found = bucket.list_with_delimiter(name or None)
    files = {
        Key(meta["path"]).name: _info(meta) for meta in found["objects"] if meta["path"] != name
    }
    return files | {Key(prefix).name: Info("folder") for prefix in found["common_prefixes"]}


def list_under(key: Key, after: Key | None = None) -> Iterator[tuple[Key, Info]]:
    """Every object under a folder, a page at a time."""
    offset = "/".join(after.parts[2:]) if after else None
    with _request(key) as (bucket, name):
        for page in bucket.list(name or None, offset=offset, chunk_size=1000):
            for meta in page:
                yield _key_in(key, meta["path"]), _info(meta)


def copy(source: Key, key: Key) -> None:
    if source.parts[:2] != key.parts[:2]:
        raise OSError(errno.EXDEV, "it is in another bucket", url_of(key))
    with _request(source) as (bucket, name):
        bucket.copy(name, "/".join(key.parts[2:]))


def delete(key: Key) -> None:
    with contextlib.suppress(FileNotFoundError), _request(key) as (bucket, name):
        bucket.delete(name)


def together(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Make requests at the same time. All have ended when this returns or raises."""
    futures = [_threads().submit(call) for call in calls]
    try:
        return [future.result() for future in futures]
    finally:
        concurrent.futures.wait([future for future in futures if not future.cancel()])


def in_background(call: Callable[[], object]) -> None:
    """Start a request whose outcome is learned in another way. Waits while many are under way."""
    _BACKGROUND.acquire()
    _threads().submit(call).add_done_callback(lambda _: _BACKGROUND.release())


@functools.cache
def _threads() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(REQUESTS_AT_ONCE, "embtool-request")
