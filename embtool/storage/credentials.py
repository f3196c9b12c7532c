"""Finding credentials as the clouds' own tools do. Their libraries are imported on use.

A provider is None where the environment holds the credentials, since obstore reads those itself.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from obstore.store import GCSConfig, GCSCredential, S3CredentialProvider

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_AWS_LIFETIME = timedelta(minutes=10)  # botocore renews a key only this long before it expires.


def _is_given(secret: str, unsigned: str) -> bool:
    is_public = os.environ.get(unsigned, "").lower() in ("1", "true", "on", "yes", "y")
    return is_public or bool(os.environ.get(secret))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The libraries raise errors of many kinds, whose words may quote a secret."""
    try:
        yield
    except Exception:
        raise OSError("found no credentials") from None


def aws_provider() -> "S3CredentialProvider | None":
    if _is_given("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"):
        return None
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    with _quietly():
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        provider = Boto3CredentialProvider(session, ttl=_AWS_LIFETIME)
    return _quietly()(provider)  # The wrapper takes over `config`, which holds the region.


def google_provider() -> "Callable[[], GCSCredential] | None":
    if _is_given("GOOGLE_BEARER_TOKEN", "GOOGLE_SKIP_SIGNATURE"):
        return None
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from obstore.auth.google import GoogleCredentialProvider

    with _quietly():
        # Given the scopes, `default` would look up the project, which needs further rights.
        found = with_scopes_if_required(google.auth.default()[0], _SCOPES)
    return _quietly()(GoogleCredentialProvider(found))


def gcs_emulator() -> "GCSConfig":
    """Google's clients send an emulator no credentials."""
    host = os.environ.get("STORAGE_EMULATOR_HOST")
    if not host or os.environ.get("GOOGLE_BASE_URL"):
        return {}
    return {
        "base_url": (host if "://" in host else f"http://{host}").rstrip("/"),
        "skip_signature": not os.environ.get("GOOGLE_BEARER_TOKEN"),
    }
