"""A bucket that is not in the region that was set."""

import pytest

from jaxcache_cli.errors import RemoteError
from jaxcache_cli.store.opening import open_entries

from ...limits import in_region, refusal


@pytest.mark.parametrize("status", [301, 400])
def test_the_region_that_s3_names_is_followed(s3, status):
    s3.proxy.limit = in_region("eu-west-2", status)
    open_entries(s3.url).store.write("name", b"data")
    store = open_entries(s3.url).store
    assert store.names() == ["name"]
    s3.proxy.requests.clear()
    assert store.read("name") == b"data" and len(s3.proxy.requests) == 1


def test_a_region_that_cannot_be_followed_is_an_error_that_says_what_to_set(s3):
    s3.proxy.limit = in_region("eu-west-2", 301, is_named=False)
    with pytest.raises(RemoteError, match=r"another region.*Set AWS_REGION"):
        open_entries(s3.url).store.check()
    s3.proxy.limit = lambda *_: refusal(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-west-2"})
    with pytest.raises(RemoteError, match=r"the region eu-west-2.*Set AWS_ENDPOINT_URL"):
        open_entries(s3.url).store.check()
