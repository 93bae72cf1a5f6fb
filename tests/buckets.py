"""Fixtures that give an empty remote of each kind."""

import json
import os
import uuid
from typing import NamedTuple

import pytest

from .servers import Proxy, google_key, moto_server, s3_client, wait_until_listening


class Place(NamedTuple):
    kind: str
    url: str
    proxy: Proxy | None


@pytest.fixture(scope="session")
def moto():
    with moto_server() as server:
        yield server


@pytest.fixture
def connect(request, monkeypatch, tmp_path):
    """Gives an empty remote of a kind, and points this process and its children at it."""

    def connect(kind):
        if kind == "folder":
            (tmp_path / "mount/team/jax").mkdir(parents=True)
            return Place(kind, str(tmp_path / "mount/team/jax"), None)
        endpoint = request.getfixturevalue("moto")[0] if kind == "moto" else os.environ.get("JAXCACHE_TEST_MINIO")
        if not endpoint:
            pytest.skip("needs MinIO, which .ci/run starts")
        wait_until_listening(endpoint)
        client, bucket = s3_client(endpoint), f"test{uuid.uuid4().hex}"
        client.create_bucket(Bucket=bucket)
        proxy = Proxy(endpoint)
        request.addfinalizer(proxy.__exit__)
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", google_key(proxy.endpoint))
        if kind == "gcs":
            rule = {
                "Effect": "Allow",
                "Principal": "*",
                "Action": "s3:*",
                "Resource": [f"arn:aws:s3:::{bucket}{end}" for end in ("", "/*")],
            }
            client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))
        return Place(kind, f"{'gs' if kind == 'gcs' else 's3'}://{bucket}/team/jax", proxy)

    return connect


@pytest.fixture(params=["folder", "moto", "minio", "gcs"])
def any_remote(request, connect):
    return connect(request.param)


@pytest.fixture(params=["moto", "minio", "gcs"])
def any_bucket(request, connect):
    return connect(request.param)


@pytest.fixture
def s3(connect):
    return connect("moto")
