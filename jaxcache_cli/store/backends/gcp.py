"""Credentials for GCS, of the kinds that obstore cannot read itself."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from ...errors import JaxCacheError, RemoteError
from .access import Access, Login

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_KINDS = ("external_account", "external_account_authorized_user", "impersonated_service_account")
_EXPLICIT_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "SERVICE_ACCOUNT",
    "GOOGLE_BEARER_TOKEN",
)
_REASONS = re.compile(r"\b(invalid_(grant|request|target|client|scope)|unauthorized_client|PERMISSION_DENIED)\b")


def _credentials_file() -> str | None:
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    if named or any(map(os.environ.get, _EXPLICIT_VARIABLES)):
        return named
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    return os.path.join(folder, "application_default_credentials.json")


def find_access() -> Access:
    plain, path = Access("the GOOGLE_* variables"), _credentials_file() or ""
    try:
        with open(path, encoding="utf-8") as file:
            if (info := json.load(file))["type"] not in _KINDS:
                return plain
    except (KeyError, OSError, TypeError, ValueError):
        return plain
    try:
        from obstore.auth.google import GoogleCredentialProvider

        provider = GoogleCredentialProvider(_load(info))
    except ImportError:
        raise JaxCacheError(
            f"the credentials in {path} need packages that {sys.executable} lacks. "
            "Run `pip install google-auth requests`."
        ) from None
    except Exception as error:
        raise RemoteError(_describe(path, error)) from None
    return Access(f"the credentials in {path}", Login(provider, lambda error: _describe(path, error)))


def _load(info: dict[str, Any]) -> Any:
    """Given a scope, `google.auth.default` would also look up a project, which takes a call and a permission."""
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
    return load(info, scopes=_SCOPES)


def _describe(path: str, error: Exception) -> str:
    """google-auth's own messages quote replies, which can hold tokens."""
    reason = found[0] if (found := _REASONS.search(str(error))) else type(error).__name__
    return (
        f"the credentials in {path} gave no token ({reason}). "
        "`gcloud auth application-default print-access-token` says more."
    )
