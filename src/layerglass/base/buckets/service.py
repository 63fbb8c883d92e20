"""The connection to an object store: its settings, its two requests, and what their failures mean."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from layerglass.base.errors import LayerglassError, require

PARALLEL_REQUESTS = 16
_SETTINGS = ("AWS_", "OBS_", "S3_")
_OBS_KEYS = {"key": "OBS_ACCESS_KEY_ID", "secret": "OBS_SECRET_ACCESS_KEY", "token": "OBS_SECURITY_TOKEN"}
_OF_ONE_OBJECT = {
    "NoSuchKey": (errno.ENOENT, "No such object"),
    "InvalidRange": (errno.EIO, "The object has shrunk"),
    "InvalidObjectState": (errno.EIO, "The object is archived"),
    "AccessDenied": (errno.EACCES, "Permission denied"),
}
# By the server's code or the client's exception. Their own words are never shown, since they may quote a key.
_CAUSES = {
    "NoSuchBucket": "{endpoint} has no such bucket; check its name and the endpoint",
    "InvalidBucketName ParamValidationError": "no bucket can have this name; check it",
    "InvalidAccessKeyId": "{endpoint} does not know the access key; check {keys}",
    "SignatureDoesNotMatch": "{endpoint} refuses the secret key; check {keys}",
    "AccessDenied AllAccessDisabled 403": "{endpoint} denies access; check {keys}, and that they may list and read it",
    "ExpiredToken InvalidToken TokenRefreshRequired": "the session token has expired or is wrong; renew it",
    "TokenRetrievalError UnauthorizedSSOTokenError SSOTokenLoadError": "the login has expired; log in again",
    "RequestTimeTooSkewed": "this machine's clock is too far from that of {endpoint}; set it",
    "AuthorizationHeaderMalformed PermanentRedirect": "the bucket is in another region; set AWS_DEFAULT_REGION",
    "NoCredentialsError PartialCredentialsError CredentialRetrievalError": "no whole credentials are found; set {keys}",
    "ProfileNotFound ConfigParseError": "the AWS profile is missing or damaged; check AWS_PROFILE and ~/.aws",
    "SSLError": "the certificate of {endpoint} is not trusted; check the endpoint, or set AWS_CA_BUNDLE",
    "ConnectionError HTTPClientError ClientPayloadError TimeoutError IncompleteRead ResponseParserError": (
        "{endpoint} does not answer; check the endpoint and the network"
    ),
    "InternalError ServiceUnavailable SlowDown 500 502 503 504": "{endpoint} is out of service; try again later",
    "ValueError UnicodeError": "a setting is malformed; check the endpoint and {keys}",
}


class BucketError(LayerglassError):
    """The whole bucket is out of reach. What was read from it earlier still holds."""


class Stat(NamedTuple):
    st_size: int
    st_mtime: float


def current_settings() -> frozenset[tuple[str, str]]:
    return frozenset((name, value) for name, value in os.environ.items() if name.startswith(_SETTINGS))


class Service:
    def __init__(self, scheme: str, bucket: str) -> None:
        self._bucket, self._url = bucket, f"{scheme}://{bucket}"
        s3fs = require("s3fs", "buckets", self._url)
        options = _options(scheme, self._url)
        self._keys = "{0}_ACCESS_KEY_ID and {0}_SECRET_ACCESS_KEY".format("OBS" if "key" in options else "AWS")
        self._endpoint = _host(options["endpoint_url"]) or "the server"
        self._filesystem = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        self._filesystem.retries = 1  # The client below retries, and the two would multiply.

    def objects(self, prefix: str, most: int | None = None) -> dict[str, Stat]:
        """Every object whose key starts so. A request gives 1,000, however deep they lie."""
        found: dict[str, Stat] = {}
        asked = {"Bucket": self._bucket, "Prefix": prefix, "MaxKeys": most or 1000, **self._filesystem.req_kw}
        method, place = "list_objects_v2", dict[str, str]()
        while True:
            with self._explained():
                page = self._filesystem.call_s3(method, **asked, **place)
            known = len(found)
            found |= {o["Key"]: Stat(o["Size"], o["LastModified"].timestamp()) for o in page.get("Contents", ())}
            if most or not page.get("IsTruncated"):
                return found
            if token := page.get("NextContinuationToken"):
                place = {"ContinuationToken": token}
            elif len(found) > known:  # OBS answers as S3's first listing call did, with no token.
                method, place = "list_objects", {"Marker": page["Contents"][-1]["Key"]}
            else:
                raise BucketError(f"{self._url}: {self._endpoint} lists only {known:,} objects; name a smaller folder")

    def read(self, key: str, start: int, end: int) -> bytes:
        with self._explained(_OF_ONE_OBJECT):
            return self._filesystem.cat_file(f"{self._bucket}/{key}", start=start, end=end)

    @contextlib.contextmanager
    def _explained(self, as_os_errors: Mapping[str, tuple[int, str]] | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            answer = getattr(error.__cause__, "response", None)
            code = str(answer.get("Error", {}).get("Code")) if isinstance(answer, dict) else ""
            if as_os_errors and code in as_os_errors:
                raise OSError(*as_os_errors[code]) from None
            signs = [code] if code else [kind.__name__ for kind in type(error).__mro__]
            cause = next(
                (cause for sign in signs for known, cause in _CAUSES.items() if sign in known.split()),
                f"{{endpoint}} fails with {re.sub(r'[^A-Za-z0-9]', '', signs[0])[:40]}; check the endpoint",
            )
            raise BucketError(f"{self._url}: {cause.format(endpoint=self._endpoint, keys=self._keys)}") from None


def _options(scheme: str, url: str) -> dict[str, Any]:
    """Whatever is not named here, s3fs and botocore take from their usual variables and files."""
    from fsspec.config import conf

    for name, value in current_settings():
        if ("KEY" in name or "TOKEN" in name) and ("\r" in value or "\n" in value):
            raise BucketError(f"{url}: {name} holds a line end, as it does when read from a Windows file; set it again")
    own = conf.get("s3", {})
    names = ("OBS_ENDPOINT",) * (scheme == "obs") + ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT")
    endpoint = next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
    endpoint = endpoint or own.get("endpoint_url") or own.get("client_kwargs", {}).get("endpoint_url")
    if endpoint and "://" not in endpoint:  # As TensorFlow and MindSpore write it.
        endpoint = f"{'http' if os.environ.get('S3_USE_HTTPS') == '0' else 'https'}://{endpoint}"
    if endpoint and ("@" in endpoint or not _host(endpoint)):
        raise BucketError(f"{url}: the endpoint is malformed; write it as https://HOST:PORT, with no key in it")
    config = {
        "connect_timeout": 5,
        "read_timeout": 20,
        "retries": {"mode": "standard", "total_max_attempts": 2},
        "max_pool_connections": PARALLEL_REQUESTS,
        # Most stores but Amazon's own lack the newer checksums.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }
    client = {name: value for name, value in own.get("client_kwargs", {}).items() if name != "endpoint_url"}
    options = {"endpoint_url": endpoint, "client_kwargs": client}
    if scheme == "obs":
        if not endpoint:  # The request would go to Amazon.
            raise BucketError(f"{url}: no endpoint is set; set OBS_ENDPOINT to obs.REGION.myhuaweicloud.com")
        if _OBS_KEYS["key"] in os.environ:
            options |= {option: os.environ.get(name) for option, name in _OBS_KEYS.items()}
        if region := re.match(r"obs\.([\w-]+)\.", _host(endpoint)):
            client["region_name"], config["s3"] = region[1], {"addressing_style": "virtual"}
    return options | {"config_kwargs": config | own.get("config_kwargs", {})}


def _host(endpoint: str | None) -> str:
    try:
        return urlsplit(endpoint or "").netloc
    except ValueError:
        return ""
