"""Profiles, SSO and Google's token exchanges, with every endpoint on loopback."""

import contextlib
import hashlib
import json
import re
import ssl
import sys
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest
from werkzeug.serving import make_ssl_devcert

from jaxcache_cli.errors import JaxCacheError
from jaxcache_cli.store.opening import open_entries

SCOPE = "https://www.googleapis.com/auth/cloud-platform"
EMPTY_LISTING = "<ListBucketResult></ListBucketResult>"
FAR = "2999-01-01T00:00:00Z"


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0)).decode()
        self.server.requests.append(self)
        status, answer = self.server.answer(self)
        self.send_response_only(status)
        self.send_header("x-amzn-errortype", "UnauthorizedException") if status == 401 else None
        self.end_headers()
        self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

    do_GET = do_PUT = do_POST = do_CONNECT = serve


@contextlib.contextmanager
def serving(answer, certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.url = f"https://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty bucket, and a home with no credentials. A call to any other host goes to a proxy, and fails the test."""
    with serving(lambda _: (200, EMPTY_LISTING)) as store, serving(lambda _: (403, "")) as elsewhere:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "GOOGLE_SERVICE_ACCOUNT_KEY"):
            monkeypatch.delenv(name)
        monkeypatch.delenv("CLOUDSDK_CONFIG", raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        for name in ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL"):
            monkeypatch.setenv(name, store.url)
        for name in ("AWS_METADATA_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, elsewhere.url.removeprefix("http://"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(name, "127.0.0.1,localhost")
        yield store
    assert [request.path for request in elsewhere.requests] == []


def signers(store):
    """The key and the region of each request."""
    signatures = (request.headers["Authorization"] for request in store.requests)
    return [re.search(r"Credential=(.*?)/\d+/(.*?)/", signature).groups() for signature in signatures]


def problem_with(url):
    with pytest.raises(JaxCacheError) as raised:
        open_entries(url).store.check()
    assert "dummy" not in str(raised.value)
    return str(raised.value)


def write_keys(project, profile):
    project.write(".aws/credentials", f"[{profile}]\naws_access_key_id=dummy-{profile}\naws_secret_access_key=dummy")


@pytest.mark.parametrize("profile", ["default", "team"])
def test_a_profile_gives_keys_region_and_endpoint_unless_a_variable_does(store, project, monkeypatch, profile):
    write_keys(project, profile)
    project.write(".aws/config", f"[profile {profile}]\nregion=eu-west-2\nendpoint_url={store.url}/of-profile")
    monkeypatch.setenv("AWS_PROFILE", profile) if profile != "default" else None
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    open_entries("s3://bucket/x").store.check()
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    open_entries("s3://bucket/x").store.check()
    assert signers(store) == [(f"dummy-{profile}", "eu-west-2"), (f"dummy-{profile}", "ap-south-1")]
    assert [request.path.startswith("/of-profile") for request in store.requests] == [True, False]


def test_only_a_profile_needs_boto3(store, project, monkeypatch):
    write_keys(project, "team")
    monkeypatch.setenv("AWS_PROFILE", "team")
    monkeypatch.setitem(sys.modules, "boto3", None)
    assert "profile team needs boto3" in problem_with("s3://bucket/x")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    open_entries("s3://bucket/x").store.check()
    assert signers(store) == [("dummy-id", "us-east-1")]


@pytest.mark.parametrize("has_boto3", [True, False])
def test_the_machines_role_serves_if_no_profile_has_credentials(store, project, monkeypatch, has_boto3):
    project.write(".aws/config", "[default]\nregion=eu-west-2")
    monkeypatch.setitem(sys.modules, "boto3", None) if not has_boto3 else None
    role = {"AccessKeyId": "dummy-role", "SecretAccessKey": "dummy", "Token": "dummy", "Expiration": FAR}
    with serving(lambda request: (200, role if request.path.endswith("/name") else "name")) as metadata:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", metadata.url)
        open_entries("s3://bucket/x").store.check()
    assert signers(store) == [("dummy-role", "eu-west-2" if has_boto3 else "us-east-1")]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[profile other]", "there is no AWS profile team"),
        ("dummy-secret", "gave no credentials (ConfigParseError)"),
        ("[profile team]\ncredential_process=sh -c 'echo dummy-secret >&2; exit 1'", "gave no credentials"),
        ("[profile team]\nmfa_serial=device", "asks for an MFA code"),
    ],
)
def test_a_bad_profile_is_named(project, monkeypatch, config, message):
    project.write(".aws/config", config)
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert message in problem_with("s3://bucket/x")


def log_in(project, expires):
    token = {"accessToken": "dummy-login", "expiresAt": expires}
    project.write(f".aws/sso/cache/{hashlib.sha1(b'company').hexdigest()}.json", json.dumps(token))


def test_sso_credentials_are_renewed_and_an_expired_login_says_how_to_log_in(store, project, monkeypatch):
    def portal(request):
        assert request.headers["x-amz-sso_bearer_token"] == "dummy-login"
        role = {"accessKeyId": f"dummy-{len(sso.requests)}", "secretAccessKey": "dummy", "sessionToken": "dummy"}
        return 200, {"roleCredentials": {**role, "expiration": int(time.time() + 300) * 1000}}

    with serving(portal) as sso:
        project.write(
            ".aws/config",
            "[default]\nsso_session=company\nsso_account_id=1\nsso_role_name=cache\n"
            f"[sso-session company]\nsso_region=us-east-1\nsso_start_url={sso.url}",
        )
        # botocore has taken this from HOME already, as it was imported.
        monkeypatch.setattr("botocore.tokens.SSOTokenProvider._SSO_TOKEN_CACHE_DIR", project.root / ".aws/sso/cache")
        monkeypatch.setattr("jaxcache_cli.store.backends.credentials._ASK_AGAIN_AFTER", timedelta(0))
        for name in ("AWS_ENDPOINT_URL_SSO", "AWS_ENDPOINT_URL_SSO_OIDC"):
            monkeypatch.setenv(name, sso.url)
        assert "Run `aws sso login --profile default`" in problem_with("s3://bucket/x")
        log_in(project, "2020-01-01T00:00:00Z")
        assert "Run `aws sso login --profile default`" in problem_with("s3://bucket/x")
        log_in(project, FAR)
        bucket = open_entries("s3://bucket/x").store
        bucket.check()
        bucket.check()
        assert len(set(signers(store))) == 2
        sso.answer = lambda request: (401, {"message": "dummy-login was revoked"})
        assert "Run `aws sso login --profile default`" in problem_with("s3://bucket/x")


def google_answer(request):
    if request.path.endswith(":generateAccessToken"):
        is_right = request.headers["Authorization"] == "Bearer dummy-own" and SCOPE in json.loads(request.body)["scope"]
        return (200, {"accessToken": "dummy-impersonated", "expireTime": FAR}) if is_right else (403, {})
    form = parse_qs(request.body)
    if "refresh_token" in form or ("scope" in form and form["subject_token"] == ["dummy-subject"]):
        return 200, {"access_token": "dummy-own", "expires_in": 3600}
    return 400, {"error": "invalid_request", "error_description": request.body}


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_ssl_devcert(str(tmp_path_factory.mktemp("tls") / "localhost"), "localhost")


@pytest.fixture
def google_files(project, monkeypatch, certificate):
    """The content of each kind of file. google-auth impersonates only over HTTPS."""
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", certificate[0])
    with serving(google_answer, certificate) as google:
        pool = {
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/ci/providers/ci",
            "token_url": f"{google.url}/token",
        }
        workload = {
            "type": "external_account",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "credential_source": {"file": str(project.root / project.write("subject", "dummy-subject"))},
            **pool,
        }
        user = {"type": "external_account_authorized_user", **pool}
        user |= dict.fromkeys(["refresh_token", "client_id", "client_secret"], "dummy")
        target = {"service_account_impersonation_url": f"{google.url}/serviceAccounts/cache@team:generateAccessToken"}
        yield {
            "workload": workload,
            "user": user,
            "impersonating-workload": workload | target,
            "impersonating-user": {"type": "impersonated_service_account", "source_credentials": user, **target},
        }


@pytest.mark.parametrize("kind", ["workload", "user", "impersonating-workload", "impersonating-user"])
def test_google_credentials_get_a_token_from_either_place(store, project, monkeypatch, google_files, kind):
    default = project.write(".config/gcloud/application_default_credentials.json", json.dumps(google_files[kind]))
    open_entries("gs://bucket/x").store.check()
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str((project.root / default).rename(project.root / "named")))
    open_entries("gs://bucket/x").store.check()
    token = "dummy-impersonated" if "impersonating" in kind else "dummy-own"
    assert [request.headers["Authorization"] for request in store.requests] == [f"Bearer {token}"] * 2


def test_google_credentials_that_fail_say_why(project, monkeypatch, google_files):
    path = project.root / project.write("named", json.dumps(google_files["workload"]))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
    project.write("subject", "dummy-wrong")
    assert f"{path} gave no token (invalid_request)" in problem_with("gs://bucket/x")
    monkeypatch.setitem(sys.modules, "obstore.auth.google", None)
    assert "pip install google-auth requests" in problem_with("gs://bucket/x")
