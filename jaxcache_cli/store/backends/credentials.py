"""Finds the credentials, endpoint and region for S3 and GCS, beyond what obstore reads from the environment."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from ...advice import to_install
from ...debug import swallowing
from ...errors import JaxCacheError, RemoteError

_AWS_VARIABLES = "the AWS_* variables"
_AWS_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
_ASK_AGAIN_AFTER = timedelta(minutes=1)
"""boto3 renews credentials 10 minutes before they expire, but only when it is asked for them."""

_GCP_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GCP_KINDS = ("external_account", "external_account_authorized_user", "impersonated_service_account")
"""The kinds of credentials that obstore cannot read itself."""
_GCP_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "SERVICE_ACCOUNT",
    "GOOGLE_BEARER_TOKEN",
)
_GCP_REASONS = re.compile(r"\b(invalid_(grant|request|target|client|scope)|unauthorized_client|PERMISSION_DENIED)\b")


class Login:
    """One of obstore's credential providers. obstore would report any failure of it as a refusal by the bucket."""

    def __init__(self, provider: Any, describe: Callable[[Exception], str]) -> None:
        self.refresh_threshold = provider.refresh_threshold
        self.problem: str | None = None
        self._provider, self._describe = provider, describe

    def __call__(self) -> Any:
        try:
            credentials = self._provider()
        except Exception as error:
            self.problem = self._describe(error)
            raise
        self.problem = None
        return credentials


class Access(NamedTuple):
    """What a client needs in order to reach a bucket."""

    source: str
    """Where the settings come from. It completes "Check ..."."""
    login: Login | None = None
    endpoint: str | None = None
    region: str | None = None


def _first_set(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def aws_access() -> Access:
    endpoint = _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    plain = Access(_AWS_VARIABLES, None, endpoint, _first_set("AWS_REGION", "AWS_DEFAULT_REGION"))
    named = _first_set("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    is_unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    if is_unsigned or _first_set("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        return plain
    has_files = any(os.path.isfile(os.path.expanduser(os.environ.get(*file))) for file in _AWS_FILES.items())
    if not named and (not has_files or _first_set("AWS_WEB_IDENTITY_TOKEN_FILE")):
        return plain
    try:
        return _from_aws_profile(named, plain)
    except ImportError:
        if named:
            raise JaxCacheError(
                f"the AWS profile {named} needs boto3, which {sys.executable} lacks. Run {to_install('boto3')}."
            ) from None
        return plain._replace(source=f"{_AWS_VARIABLES} (~/.aws is read only after {to_install('boto3')})")
    except JaxCacheError:
        raise
    except Exception as error:
        raise RemoteError(_describe_aws_error(named or "default", error)) from None


def _from_aws_profile(named: str | None, plain: Access) -> Access:
    import boto3
    import botocore.session
    from botocore.configprovider import ConfiguredEndpointProvider
    from obstore.auth.boto3 import Boto3CredentialProvider

    name, core = named or "default", botocore.session.Session(profile=named)
    session, profile = boto3.Session(botocore_session=core), core.get_scoped_config()
    if "mfa_serial" in profile and not os.isatty(0):
        raise RemoteError(
            f"the AWS profile {name} asks for an MFA code, and there is no terminal to ask on. "
            f"Set the variables that `aws configure export-credentials --profile {name} --format env` prints."
        )
    login = None
    if session.get_credentials():
        provider = Boto3CredentialProvider(session, ttl=_ASK_AGAIN_AFTER)
        provider.refresh_threshold = timedelta(0)  # type: ignore[attr-defined]
        login = Login(provider, lambda error: _describe_aws_error(name, error))
    endpoint = plain.endpoint or ConfiguredEndpointProvider(core.full_config, profile, "s3").provide()
    return Access(f"the AWS profile {name}", login, endpoint, plain.region or session.region_name)


def _describe_aws_error(profile: str, error: Exception) -> str:
    """Word a failure of boto3's, whose own messages can quote a file or a program's output, and so credentials."""
    kind = type(error).__name__
    if kind == "ProfileNotFound":
        return f"there is no AWS profile {profile}. Check AWS_PROFILE, and the files in ~/.aws."
    if "SSOToken" in kind or kind == "TokenRetrievalError":
        return f"the AWS profile {profile} has no valid SSO login. Run `aws sso login --profile {profile}`."
    return (
        f"the AWS profile {profile} gave no credentials ({kind}). "
        f"`aws sts get-caller-identity --profile {profile}` says more."
    )


def is_wrong_region(failure: str) -> bool:
    return bool(_WRONG_REGION.search(failure))


def region_of(bucket: str, access: Access, failure: str, seconds: float) -> str | None:
    """The bucket's region, which S3 tells anyone. obstore drops a redirect's headers, so this may ask again."""
    import http.client
    import urllib.error
    import urllib.request

    if named := re.search(r"<Region>([\w-]+)</Region>", failure):
        return named[1]
    endpoint = access.endpoint or f"https://s3.{access.region or 'us-east-1'}.amazonaws.com"
    with swallowing(OSError, ValueError, http.client.HTTPException):
        request = urllib.request.Request(f"{endpoint.rstrip('/')}/{bucket}", method="HEAD")
        try:
            reply = urllib.request.urlopen(request, timeout=seconds)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            region: str = reply.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[\w-]+", region) else None
    return None


def _gcp_credentials_file() -> str | None:
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if named or any(map(os.environ.get, _GCP_VARIABLES)):
        return named
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    return os.path.join(folder, "application_default_credentials.json")


def gcp_access() -> Access:
    plain, path = Access("the GOOGLE_* variables"), _gcp_credentials_file() or ""
    try:
        with open(path, encoding="utf-8") as file:
            if (info := json.load(file))["type"] not in _GCP_KINDS:
                return plain
    except (KeyError, OSError, TypeError, ValueError):
        return plain
    try:
        from obstore.auth.google import GoogleCredentialProvider

        provider = GoogleCredentialProvider(_load_gcp_credentials(info))
    except ImportError:
        raise JaxCacheError(
            f"the credentials in {path} need packages that {sys.executable} lacks. "
            f"Run {to_install('google-auth requests')}."
        ) from None
    except Exception as error:
        raise RemoteError(_describe_gcp_error(path, error)) from None
    return Access(f"the credentials in {path}", Login(provider, lambda error: _describe_gcp_error(path, error)))


def _load_gcp_credentials(info: dict[str, Any]) -> Any:
    """Load them by their kind. `google.auth.default` would also look up a project, at a call and a permission."""
    from google.auth import aws, external_account_authorized_user, identity_pool, impersonated_credentials, pluggable

    load: Any
    if info["type"] == "external_account_authorized_user":
        load = external_account_authorized_user.Credentials.from_info
        return load(info)  # Its scopes were settled at login.
    if info["type"] == "impersonated_service_account":
        load = impersonated_credentials.Credentials.from_impersonated_service_account_info
    elif "environment_id" in info["credential_source"]:
        load = aws.Credentials.from_info
    elif "executable" in info["credential_source"]:
        load = pluggable.Credentials.from_info
    else:
        load = identity_pool.Credentials.from_info
    return load(info, scopes=_GCP_SCOPES)


def _describe_gcp_error(path: str, error: Exception) -> str:
    """Word a failure of google-auth's, whose own messages quote replies, which can hold tokens."""
    reason = found[0] if (found := _GCP_REASONS.search(str(error))) else type(error).__name__
    return (
        f"the credentials in {path} gave no token ({reason}). "
        "`gcloud auth application-default print-access-token` says more."
    )
