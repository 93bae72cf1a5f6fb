"""Credentials, endpoint and region for S3."""

from __future__ import annotations

import os
import re
import sys
from datetime import timedelta

from ...debug import swallowing
from ...errors import JaxCacheError, RemoteError
from .access import Access, Login

_VARIABLES = "the AWS_* variables"
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|IllegalLocationConstraint")
_ASK_AGAIN_AFTER = timedelta(minutes=1)
"""boto3 renews credentials 10 minutes before they expire, but only when it is asked for them."""


def _first_set(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def find_access() -> Access:
    endpoint = _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    plain = Access(_VARIABLES, None, endpoint, _first_set("AWS_REGION", "AWS_DEFAULT_REGION"))
    named = _first_set("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
    is_unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    if is_unsigned or _first_set("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        return plain
    has_files = any(os.path.isfile(os.path.expanduser(os.environ.get(*file))) for file in _FILES.items())
    if not named and (not has_files or _first_set("AWS_WEB_IDENTITY_TOKEN_FILE")):
        return plain
    try:
        return _from_profile(named, plain)
    except ImportError:
        if named:
            raise JaxCacheError(
                f"the AWS profile {named} needs boto3, which {sys.executable} lacks. Run `pip install boto3`."
            ) from None
        return plain._replace(source=f"{_VARIABLES} (~/.aws is read only after `pip install boto3`)")
    except JaxCacheError:
        raise
    except Exception as error:
        raise RemoteError(_describe(named or "default", error)) from None


def _from_profile(named: str | None, plain: Access) -> Access:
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
        login = Login(provider, lambda error: _describe(name, error))
    endpoint = plain.endpoint or ConfiguredEndpointProvider(core.full_config, profile, "s3").provide()
    return Access(f"the AWS profile {name}", login, endpoint, plain.region or session.region_name)


def _describe(profile: str, error: Exception) -> str:
    """boto3's own messages can quote a file or a program's output, and so credentials."""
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
    """obstore drops a redirect's headers, so we ask again. S3 tells anyone a bucket's region."""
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
