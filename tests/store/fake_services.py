"""Fronts for MinIO that differ from S3 as other services are documented, or reported, to differ."""

import asyncio
import hashlib
import hmac
import re

import aiohttp
import yarl
from aiohttp import web
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.store.storages import PASSWORD, USER

HOST = "storage.test"


class Refused(Exception):
    """Its arguments are the status and the code."""


class FakeService:
    """As it stands, one that knows no conditional write, and ignores the headers that ask for one."""

    # The code with which it refuses a bucket in the path, if it does.
    path_style_refusal = None
    taken = (412, "PreconditionFailed")

    def __init__(self, bucket):
        self._bucket, self._minio = bucket.name, bucket.settings["endpoint"]

    async def __aenter__(self):
        self._session = aiohttp.ClientSession()
        self._runner = web.ServerRunner(web.Server(self._answer))
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.settings = {
            "endpoint": f"http://{HOST}:{self._runner.addresses[0][1]}",
            "addressing_style": "auto",
        }
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await self._session.close()

    def authenticate(self, request):
        if not request.headers["Authorization"].startswith("AWS4-HMAC-SHA256 "):
            raise Refused(403, "AccessDenied")

    def is_conditional(self, request):
        return False

    async def forward(self, method, target, headers, body):
        signed = AWSRequest(method, self._minio + target, headers, body)
        await asyncio.to_thread(S3SigV4Auth(Credentials(USER, PASSWORD), "s3", "us-east-1").add_auth, signed)
        url = yarl.URL(signed.url, encoded=True)
        async with self._session.request(
            method, url, headers=dict(signed.headers), data=body or None
        ) as reply:
            names = ("ETag", "Content-Range", "Content-Length")
            kept = {name: reply.headers[name] for name in names if name in reply.headers}
            return web.Response(status=reply.status, headers=kept, body=await reply.read())

    async def _answer(self, request):
        if request.headers.get("Expect"):
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, target = await request.content.read(), request.raw_path
        try:
            if request.host.startswith(f"{self._bucket}."):
                target = f"/{self._bucket}{target}"
            elif self.path_style_refusal:
                raise Refused(403, self.path_style_refusal)
            # What botocore sends by default since 1.36.
            if "aws-chunked" in request.headers.get("Content-Encoding", "") or any(
                re.match("x-amz-(trailer|checksum-|sdk-checksum)", name.lower()) for name in request.headers
            ):
                raise Refused(400, "InvalidArgument")
            self.authenticate(request)
            headers = {
                name: request.headers[name] for name in ("Range", "Content-MD5") if name in request.headers
            }
            if request.method == "PUT" and self.is_conditional(request):
                headers["If-None-Match"] = "*"
            if (reply := await self.forward(request.method, target, headers, body)).status == 412:
                raise Refused(*self.taken)
        except Refused as refusal:
            status, code = refusal.args
            return web.Response(status=status, text=f"<Error><Code>{code}</Code><Message/></Error>")
        return reply


class FakeAlibaba(FakeService):
    path_style_refusal = "SecondLevelDomainForbidden"
    taken = (409, "FileAlreadyExists")
    has_versions = False

    def is_conditional(self, request):
        if "If-None-Match" in request.headers:
            raise Refused(501, "NotImplemented")
        return request.headers.get("x-oss-forbid-overwrite") == "true" and not self.has_versions

    async def forward(self, method, target, headers, body):
        """A range that does not lie within the object is ignored."""
        if "Range" in headers:
            size = int((await super().forward("HEAD", target, {}, b"")).headers["Content-Length"])
            headers = headers if int(headers["Range"].partition("-")[2]) < size else {}
        return await super().forward(method, target, headers, body)


class FakeTencent(FakeService):
    path_style_refusal = "PathStyleDomainForbidden"
    taken = (409, "FileAlreadyExists")

    def is_conditional(self, request):
        return request.headers.get("x-cos-forbid-overwrite") == "true"


class FakeGoogle(FakeService):
    def authenticate(self, request):
        families = {name.lower().split("-")[1] for name in request.headers if name.lower().startswith("x-")}
        if families >= {"amz", "goog"}:
            raise Refused(400, "ExcessHeaderValues")
        if "goog" not in families:
            return super().authenticate(request)
        credential = rf"{USER}/(\d+/\S+/storage/goog4_request)"
        form = rf"GOOG4-HMAC-SHA256 Credential={credential}, SignedHeaders=(\S+), Signature=(\w+)"
        scope, signed, signature = re.fullmatch(form, request.headers["Authorization"]).groups()
        assert set(signed.split(";")) >= {
            "host",
            *(n.lower() for n in request.headers if "goog" in n.lower()),
        }
        lines = [request.method, request.rel_url.raw_path, ""]
        lines += [f"{name}:{request.headers[name]}" for name in sorted(signed.split(";"))]
        lines += ["", signed, request.headers["x-goog-content-sha256"]]
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        key = b"GOOG4" + PASSWORD.encode()
        for part in scope.split("/"):
            key = hmac.digest(key, part.encode(), "sha256")
        text = f"GOOG4-HMAC-SHA256\n{request.headers['x-goog-date']}\n{scope}\n{digest}"
        if signature != hmac.digest(key, text.encode(), "sha256").hex():
            raise Refused(403, "SignatureDoesNotMatch")
        return None

    def is_conditional(self, request):
        return request.headers.get("x-goog-if-generation-match") == "0"

    async def forward(self, method, target, headers, body):
        """To delete what is not there is an error."""
        is_deletion = method == "DELETE" and "?" not in target
        if is_deletion and (await super().forward("HEAD", target, {}, b"")).status == 404:
            raise Refused(404, "NoSuchKey")
        return await super().forward(method, target, headers, body)
