"""What real stores refuse, and those on loopback do not. Each is a `limit` for a `Proxy`."""

import re
import threading
import time
from urllib.parse import unquote, urlsplit


def refusal(status, code, details="", headers=None):
    return status, headers or {}, f"<Error><Code>{code}</Code>{details}</Error>".encode()


class WriteLimits:
    """GCS's: one write a second to a name, and no overwriting for those who may not delete."""

    def __init__(self, may_delete=True):
        self.may_delete, self.refused = may_delete, []
        self._names, self._written_at, self._lock = set(), {}, threading.Lock()

    def let_a_second_pass(self):
        self._written_at.clear()

    def __call__(self, request, body, forward):
        url = urlsplit(request.path)
        name, is_delete = unquote(url.path), request.command == "DELETE"
        if url.query.rstrip("=") == "delete":
            name, is_delete = f"{name.rstrip('/')}/{re.search('<Key>(.*)</Key>', body.decode())[1]}", True
        elif url.query or request.command in ("GET", "HEAD"):
            return forward()
        with self._lock:
            if not self.may_delete and (is_delete or name in self._names):
                answer = refusal(403, "AccessDenied")
            elif name in self._written_at and time.monotonic() < self._written_at[name] + 1:
                answer = refusal(429, "SlowDown")
            elif (answer := forward())[0] < 300:
                self._written_at[name] = time.monotonic()
                self._names = self._names - {name} if is_delete else self._names | {name}
            if answer[0] in (403, 429):
                self.refused.append(name)
            return answer


def in_region(region, status, is_named=True):
    """S3 redirects a request for another region. Where one endpoint serves all regions, the answer is 400."""

    def limit(request, body, forward):
        if f"/{region}/s3/" in request.headers.get("Authorization", ""):
            return forward()
        if status == 400:
            return refusal(400, "AuthorizationHeaderMalformed", f"<Region>{region}</Region>")
        return refusal(301, "PermanentRedirect", headers={"x-amz-bucket-region": region} if is_named else None)

    return limit


def short_pages(request, body, forward):
    """A store may list fewer names than it is asked for. MinIO would find the signature broken."""
    request.path += "&max-keys=20" if "list-type" in request.path else ""
    return forward()


def without_conditions(request, body, forward):
    return refusal(501, "NotImplemented") if "If-None-Match" in request.headers else forward()
