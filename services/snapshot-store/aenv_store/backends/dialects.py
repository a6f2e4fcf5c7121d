"""How each service with S3's API is told to write an object only if its key is free.

Alibaba's OSS refuses S3's header, and Google's Cloud Storage takes it and overwrites the object anyway. The
headers of Alibaba and Tencent do nothing in a bucket with versions. So a dialect is trusted only once tried.
"""

import hashlib
import hmac
import time
from typing import Any, NamedTuple

import botocore.auth


class Dialect(NamedTuple):
    header: str
    value: str
    # Empty: S3's.
    signer: str = ""


_GOOG4 = "goog4"
DIALECTS = (
    Dialect("If-None-Match", "*"),
    Dialect("x-oss-forbid-overwrite", "true"),
    Dialect("x-cos-forbid-overwrite", "true"),
    Dialect("x-goog-if-generation-match", "0", _GOOG4),
)
# The codes of a write that lost to another.
TAKEN = ("PreconditionFailed", "ConditionalRequestConflict", "FileAlreadyExists")


def teach(client: Any) -> None:
    """Gives the client's `put_object` the parameter `IfAbsent`, which is a Dialect."""

    def take(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        context["dialect"] = params.pop("IfAbsent", None)

    def add_header(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        if dialect := context["dialect"]:
            params["headers"][dialect.header] = dialect.value

    def choose_signer(context: dict[str, Any], **_: object) -> str | None:
        return (dialect.signer or None) if (dialect := context["dialect"]) else None

    botocore.auth.AUTH_TYPE_MAPS[_GOOG4] = _Goog4Auth
    client.meta.events.register("provide-client-params.s3.PutObject", take)
    client.meta.events.register("before-call.s3.PutObject", add_header)
    client.meta.events.register("choose-signer.s3.PutObject", choose_signer)


class _Goog4Auth(botocore.auth.S3SigV4Auth):  # type: ignore[misc]
    """S3's signature under Google's names. Google refuses a request with both x-amz- and x-goog- headers."""

    def payload(self, _request: object) -> str:
        return "UNSIGNED-PAYLOAD"

    def add_auth(self, request: Any) -> None:
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        request.headers["x-goog-date"] = now
        request.headers["x-goog-content-sha256"] = self.payload(request)
        scope = [now[:8], self._region_name, "storage", "goog4_request"]
        digest = hashlib.sha256(self.canonical_request(request).encode()).hexdigest()
        signature = f"GOOG4{self.credentials.secret_key}".encode()
        for text in (*scope, "\n".join(["GOOG4-HMAC-SHA256", now, "/".join(scope), digest])):
            signature = hmac.digest(signature, text.encode(), "sha256")
        signed = self.signed_headers(self.headers_to_sign(request))
        request.headers["Authorization"] = (
            f"GOOG4-HMAC-SHA256 Credential={self.credentials.access_key}/{'/'.join(scope)}, "
            f"SignedHeaders={signed}, Signature={signature.hex()}"
        )
