"""The minio client: its endpoint, credentials, timeouts and retries."""

import os
from urllib.parse import urlsplit

import urllib3
from minio import Minio
from minio.credentials.credentials import Credentials
from minio.credentials.providers import (
    AWSConfigProvider,
    ChainedProvider,
    EnvAWSProvider,
    IamAwsProvider,
    Provider,
    StaticProvider,
)

from jobrelay.schemas.errors import SettingsError, Unavailable
from jobrelay.settings import StorageSettings
from jobrelay.storage.threaded import THREADS

AWS_ENDPOINT = "https://s3.amazonaws.com"
TIMEOUT_SECONDS = 10
CREDENTIALS_TIMEOUT_SECONDS = 3


def connection_pool() -> urllib3.PoolManager:
    # Callers retry with their own backoff, so these retries cover only a blip or a stale connection.
    retries = urllib3.Retry(
        total=2,
        connect=1,
        read=1,
        redirect=False,
        backoff_factor=0.1,
        status_forcelist=(500, 502, 503, 504),
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    # There are more connections than threads, because a read keeps its connection between blocks.
    return urllib3.PoolManager(maxsize=4 * THREADS, timeout=TIMEOUT_SECONDS, retries=retries)


def make_client(settings: StorageSettings, connections: urllib3.PoolManager, url: str | None = None) -> Minio:
    endpoint = urlsplit(url or settings.endpoint or AWS_ENDPOINT)
    try:
        return Minio(
            endpoint.netloc + endpoint.path,
            secure=endpoint.scheme == "https",
            region=settings.region,
            credentials=_credentials(settings),
            http_client=connections,
        )
    except ValueError as error:
        raise SettingsError(f"storage.{'public_url' if url else 'endpoint'} or storage.region: {error}") from None


def _credentials(settings: StorageSettings) -> Provider:
    if settings.access_key and settings.secret_key:
        return StaticProvider(settings.access_key.get_secret_value(), settings.secret_key.get_secret_value())
    return _AwsChain([EnvAWSProvider(), AWSConfigProvider(), *_role()])


def _role() -> list[Provider]:
    """Return the provider for a web identity's, a container's or an instance's IAM role.

    minio ignores AWS's variables for endpoints, so they are read here.
    """
    variable = os.environ.get
    if variable("AWS_WEB_IDENTITY_TOKEN_FILE"):
        endpoint = variable("AWS_ENDPOINT_URL_STS")
    elif variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") or variable("AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        endpoint = None
    elif variable("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return []
    else:
        endpoint = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT", "").rstrip("/")
    # Retries are off, because urllib3 would log each one's URL, which can hold an identity token.
    connections = urllib3.PoolManager(timeout=CREDENTIALS_TIMEOUT_SECONDS, retries=False)
    return [IamAwsProvider(custom_endpoint=endpoint or None, http_client=connections)]


class _AwsChain(ChainedProvider):
    def retrieve(self) -> Credentials:
        try:
            return super().retrieve()
        except Exception:  # Each provider raises its own errors, and some of them quote secrets.
            raise Unavailable(
                "The store is unavailable",
                "Found no S3 credentials. Set storage.access_key and storage.secret_key, "
                "or provide AWS variables, an AWS credentials file or an IAM role.",
            ) from None
