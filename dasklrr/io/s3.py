"""Resolution of an S3 bucket's connection settings, by the rules of the AWS CLI.

botocore, which that CLI uses, resolves the credentials, endpoint, region and CA bundle. obstore
then transfers the data, because it is faster.
"""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from dasklrr.errors import InputError

# obstore refreshes credentials five minutes before they expire, hence once a minute. botocore
# renews the underlying credentials in time.
_LEASE_DURATION = timedelta(minutes=6)


class BucketConfig(NamedTuple):
    """The arguments of obstore's `S3Store`. They are provisional unless `has_responded`."""

    arguments: dict[str, Any]
    client_options: dict[str, Any]
    has_responded: bool
    #: True if requests are unsigned only because the lookup found no credentials.
    lacks_credentials: bool


def resolve_bucket_config(bucket: str, timeout: float) -> BucketConfig:
    """Send one HeadBucket request for `bucket` with botocore, and return the settings it used.

    `timeout` is in seconds. Invalid AWS settings and TLS failures raise `InputError`.
    """
    session = botocore.session.Session()
    try:
        client, credentials = _create_client(session, timeout)
    except InputError:
        raise
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        # An invalid endpoint is not echoed, as it may have a password in it.
        cause = " ".join(re.sub(r"(?s)(?<=Invalid endpoint):.*", "", str(error)).split())
        if cause == "Invalid endpoint":
            cause = "the endpoint (AWS_ENDPOINT_URL) must be a URL such as https://host:9000"
        raise InputError(f"cannot use the AWS settings for s3://{bucket}: {cause}") from None
    client_options: dict[str, Any] = {}
    if bundle := session.get_config_variable("ca_bundle"):
        try:
            client_options["root_certificate"] = Path(bundle).expanduser().read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the CA bundle {bundle}: {error.strerror}") from None
    url, region, has_responded = _probe_bucket(client, bucket)
    client_options["allow_http"] = url.startswith("http://")
    # With `virtual_hosted_style_request`, obstore uses `endpoint` as the bucket's URL, whatever its
    # style. However, AWS_ENDPOINT_URL_S3 overrides `endpoint` and does not include the bucket.
    is_bucket_url = not os.getenv("AWS_ENDPOINT_URL_S3")
    config = {"endpoint": url, "virtual_hosted_style_request": is_bucket_url, "region": region}
    config["skip_signature"] = credentials is None
    provider = credentials and partial(_get_credential_lease, credentials)
    arguments = {"config": config, "credential_provider": provider}
    lacks_credentials = not (credentials or _is_signing_disabled())
    return BucketConfig(arguments, client_options, has_responded, lacks_credentials)


def _is_signing_disabled() -> bool:
    return os.getenv("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "yes", "on")


def _create_client(session: botocore.session.Session, timeout: float) -> tuple[Any, Any]:
    """Return a client and its credentials, which are None for unsigned requests."""
    # botocore reads neither AWS_REGION, which is the CLI's, nor AWS_ENDPOINT, which is obstore's.
    if region := os.getenv("AWS_REGION"):
        session.set_config_variable("region", region)
    endpoint = os.getenv("AWS_ENDPOINT") or None
    if os.getenv("AWS_ENDPOINT_URL") or os.getenv("AWS_ENDPOINT_URL_S3"):
        endpoint = None
    credentials = None if _is_signing_disabled() else session.get_credentials()
    config = Config(
        signature_version=None if credentials else UNSIGNED,
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"total_max_attempts": 1},
    )
    client = session.create_client("s3", endpoint_url=endpoint, config=config)
    if urlsplit(client.meta.endpoint_url).scheme not in ("http", "https"):
        raise ValueError("Invalid endpoint")
    values = {"region": client.meta.region_name, "endpoint": client.meta.endpoint_url}
    if credentials:
        frozen = credentials.get_frozen_credentials()
        values |= {"access key id": frozen.access_key, "secret access key": frozen.secret_key}
        values |= {"session token": frozen.token}
    for name, value in values.items():
        if value and not value.isprintable():
            raise ValueError(f"the {name} has a line break or control character; remove it")
    return client, credentials


def _probe_bucket(client: Any, bucket: str) -> tuple[str, str, bool]:
    """Return the bucket's URL and region after any redirect, and whether the server responded."""
    requests: list[tuple[str, str]] = []

    def record_request(request: Any, region_name: str, **_: Any) -> None:
        region = request.context.get("signing", {}).get("region") or region_name
        requests.append((request.url.rstrip("/"), region))

    client.meta.events.register("before-sign.s3", record_request)
    has_responded = False
    with suppress(exceptions.HTTPClientError, exceptions.ConnectionError):  # obstore will retry
        try:
            client.head_bucket(Bucket=bucket)
            has_responded = True
        except exceptions.ClientError as error:  # access to keys need not include HeadBucket
            has_responded = error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
        except exceptions.SSLError as error:
            reason = re.search(r"\[(?:SSL|X509).*?\] ([^(]*)", str(error))
            raise InputError(
                f"no secure connection to s3://{bucket}: {reason[1].strip() if reason else 'TLS'}; "
                "check the endpoint, or name the server's certificate authority in AWS_CA_BUNDLE"
            ) from None
        except exceptions.ParamValidationError:
            raise InputError(f"{bucket!r} is not a valid name for a bucket") from None
        finally:
            client.close()
    return *requests[-1], has_responded


def _get_credential_lease(credentials: Any) -> dict[str, Any]:
    frozen = credentials.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + _LEASE_DURATION,
    }
