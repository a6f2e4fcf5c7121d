"""Objects in a bucket of S3, or of any service with its API and its conditional writes.

botocore retries each request, when it is throttled too. A download that breaks off is taken up here.
"""

import asyncio
import base64
import contextlib
import hashlib
import io
import itertools
import random
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import aioboto3
import aiohttp
from aiobotocore.config import AioConfig
from botocore.exceptions import BotoCoreError, ClientError

from aenv_core.errors import InvalidArgument, NoCapacity, Unavailable, Unsupported
from aenv_core.ids import new_id
from aenv_core.tables import StoreSettings
from aenv_store.backends import dialects
from aenv_store.backends.dialects import DIALECTS, TAKEN, Dialect

PART_BYTES = 8 << 20
# How long a trial of conditional writes holds. Turning on a bucket's versioning can end them.
TRUST_SECONDS = 600
_MAX_PARTS = 10_000
_PARTS_AT_ONCE = 3
_ATTEMPTS = 4
_DENIED_ATTEMPTS = 6
_PAGE_KEYS = 1000
# MinIO can count keys before StartAfter towards MaxKeys, and then call a short page the last. So a few more
# are asked for, and a listing that starts after a key ends only with an empty page.
_SPARE_KEYS = 16
_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage")
_MISSING = ("NoSuchKey", "404")
# Alibaba's and Tencent's answers to a bucket's name in the path.
_NOT_BY_PATH = ("SecondLevelDomainForbidden", "PathStyleDomainForbidden")
_BROKEN = (BotoCoreError, aiohttp.ClientError, OSError)


@contextlib.asynccontextmanager
async def open_oss(settings: StoreSettings, deadline_scale: float) -> AsyncIterator["Oss"]:
    async with contextlib.AsyncExitStack() as stack:
        style = settings.addressing_style
        oss = await stack.enter_async_context(_connect(settings, style, deadline_scale))
        # For any endpoint but AWS's, botocore takes `auto` for `path`.
        if style == "auto" and settings.endpoint and await oss.is_address_refused():
            await stack.aclose()
            oss = await stack.enter_async_context(_connect(settings, "virtual", deadline_scale))
        # A full bucket must open, so that collection can empty it. Its first conditional write is the trial.
        with contextlib.suppress(NoCapacity):
            await oss.dialect()
        yield oss


@contextlib.asynccontextmanager
async def _connect(settings: StoreSettings, style: str, deadline_scale: float) -> AsyncIterator["Oss"]:
    config = AioConfig(
        # Each body carries an MD5 that a thread has made. botocore's own checksums are made on the event
        # loop, and many services refuse them.
        s3={"addressing_style": style, "payload_signing_enabled": False},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"mode": "standard"},
        connect_timeout=5 * deadline_scale,
        read_timeout=30 * deadline_scale,
        max_pool_connections=256,
    )
    secret = settings.secret_access_key
    async with contextlib.AsyncExitStack() as stack:
        try:
            session = aioboto3.Session(
                aws_access_key_id=settings.access_key_id or None,
                aws_secret_access_key=secret.get_secret_value() if secret else None,
                region_name=settings.region,
            )
            opening = session.client("s3", endpoint_url=settings.endpoint or None, config=config)
            client = await stack.enter_async_context(opening)
        except (BotoCoreError, ValueError) as error:
            raise InvalidArgument(f"cannot open the bucket {settings.bucket}: {error}") from None
        dialects.teach(client)
        for write in ("PutObject", "UploadPart", "CompleteMultipartUpload"):
            client.meta.events.register(f"needs-retry.s3.{write}", _delay_after_denial)
        yield Oss(client, settings.bucket, settings.prefix)


def _delay_after_denial(response: Any, attempts: int, **_: object) -> float | None:
    """Seconds until botocore sends a denied write again, or None to leave the matter to its own rules.

    MinIO removes a folder with its last key, and denies a write that was about to land in that folder.
    """
    is_denied = response and response[1].get("Error", {}).get("Code") == "AccessDenied"
    return random.uniform(0.005, 0.03) * attempts if is_denied and attempts < _DENIED_ATTEMPTS else None


class Oss:
    def __init__(self, client: Any, bucket: str, prefix: str) -> None:
        self._client = client
        self._bucket = bucket
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._dialect = DIALECTS[0]
        self._trusted_until = 0.0
        self._trying = asyncio.Lock()

    async def is_address_refused(self) -> bool:
        with self._translated():
            try:
                await self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            except ClientError as error:
                if error.response["Error"].get("Code") in _NOT_BY_PATH:
                    return True
                raise
        return False

    async def dialect(self) -> Dialect:
        """One in which this bucket has lately refused to overwrite an object."""
        async with self._trying:
            if time.monotonic() < self._trusted_until:
                return self._dialect
            for dialect in dict.fromkeys((self._dialect, *DIALECTS)):
                if await self._is_obeyed(dialect):
                    self._dialect, self._trusted_until = dialect, time.monotonic() + TRUST_SECONDS
                    return dialect
        raise Unsupported(
            f"cannot use the bucket {self._bucket} at {self._client.meta.endpoint_url}: it obeys none of "
            f"{', '.join(each.header for each in DIALECTS)}, so writers would overwrite each other. "
            "On Alibaba's OSS and Tencent's COS, use a bucket that has never had versioning"
        )

    async def _is_obeyed(self, dialect: Dialect) -> bool:
        key = f"drafts/{new_id()}"
        not_understood = (400, 501, 401, 403) if dialect.signer else (400, 501)
        await self._send("put_object", key, b"first", (*TAKEN, *not_understood), IfAbsent=dialect)
        if await self.size(key) is None:
            return False
        try:
            overwritten = await self._send("put_object", key, b"second", TAKEN, IfAbsent=dialect)
            return not overwritten and await self.get(key) == b"first"
        finally:
            await self._ask("delete_object", key)

    async def get(self, key: str) -> bytes | None:
        with self._translated():
            for attempts_left in reversed(range(_ATTEMPTS)):
                if not (reply := await self._ask("get_object", key, _MISSING)):
                    break
                with contextlib.suppress(*_BROKEN if attempts_left else ()), _closing(reply) as body:
                    return bytes(await body.read())
        return None

    async def size(self, key: str) -> int | None:
        reply = await self._ask("head_object", key, _MISSING)
        return int(reply["ContentLength"]) if reply else None

    async def read(self, key: str, start: int, stop: int, step: int) -> AsyncGenerator[bytes, None]:
        failures = 0
        while start < stop:
            reply = await self._ask(
                "get_object", key, (*_MISSING, "InvalidRange"), Range=f"bytes={start}-{stop - 1}"
            )
            if not reply:
                return
            if start and "ContentRange" not in reply:
                # Alibaba's OSS sends the whole object for a range that goes past its end.
                reply["Body"].release()
                if reply["ContentLength"] >= stop:
                    raise Unavailable(f"cannot read {key} from the bucket {self._bucket}: it ignores ranges")
                stop = reply["ContentLength"]
                continue
            stop = min(stop, start + reply["ContentLength"])
            failures += 1
            with (
                self._translated(),
                contextlib.suppress(*_BROKEN if failures < _ATTEMPTS else ()),
                _closing(reply) as body,
            ):
                while start < stop:
                    yield (data := await _read_exactly(body, min(step, stop - start)))
                    start, failures = start + len(data), 0

    async def put(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        if not if_absent:
            await self._send("put_object", key, data)
            return True
        for _ in range(_ATTEMPTS):
            if await self._send("put_object", key, data, TAKEN, IfAbsent=await self.dialect()):
                return True
            # The winner may be our own first try, whose reply was lost.
            if (present := await self.get(key)) is not None:
                return present == data
        raise Unavailable(f"cannot write {key} to the bucket {self._bucket}: other writers keep interfering")

    async def put_stream(self, key: str, size: int, pieces: AsyncIterator[bytes]) -> None:
        if size <= PART_BYTES:
            await self.put(key, b"".join([data async for data in pieces]))
            return
        # A client that hangs up must not cut this short, or the upload would exist and we would not know it.
        creation = asyncio.create_task(self._ask("create_multipart_upload", key))
        sending: deque[asyncio.Task[dict[str, object]]] = deque()
        sent: list[dict[str, object]] = []
        numbers = itertools.count(1)

        async def send(number: int, part: bytes) -> dict[str, object]:
            reply = await self._send("upload_part", key, part, PartNumber=number, **upload)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            upload = {"UploadId": (await asyncio.shield(creation))["UploadId"]}
            async for part in _parts(pieces, max(PART_BYTES, size // _MAX_PARTS + 1)):
                if len(sending) == _PARTS_AT_ONCE:
                    sent.append(await sending.popleft())
                sending.append(asyncio.create_task(send(next(numbers), part)))
            while sending:
                sent.append(await sending.popleft())
            # The upload is gone if this is a retry of a request that did its work.
            parts = {"MultipartUpload": {"Parts": sent}, **upload}
            done = await self._ask("complete_multipart_upload", key, ("NoSuchUpload",), **parts)
            if not done and await self.size(key) != size:
                raise Unavailable(f"cannot write {key} to the bucket {self._bucket}: the upload was dropped")
        except BaseException:
            for task in sending:
                task.cancel()
            await asyncio.gather(*sending, return_exceptions=True)
            with contextlib.suppress(Unavailable):  # then `sweep` does it
                await self._ask("abort_multipart_upload", key, UploadId=(await creation)["UploadId"])
            raise

    async def delete(self, key: str) -> bool:
        if await self.size(key) is None:
            return False
        # Google's service, unlike S3, complains if another replica was first.
        await self._ask("delete_object", key, _MISSING)
        return True

    async def keys(self, prefix: str, after: str, limit: int) -> list[str]:
        found: list[str] = []
        with self._translated():
            while len(found) < limit:
                start = {"StartAfter": self._prefix + after} if after > prefix else {}
                request: dict[str, object] = {
                    "Bucket": self._bucket,
                    "Prefix": self._prefix + prefix,
                    **start,
                }
                request["MaxKeys"] = min(limit - len(found) + _SPARE_KEYS, _PAGE_KEYS)
                page = await self._client.list_objects_v2(**request)
                while page["IsTruncated"] and not page.get("Contents"):
                    token = page["NextContinuationToken"]
                    page = await self._client.list_objects_v2(**request, ContinuationToken=token)
                keys = [item["Key"].removeprefix(self._prefix) for item in page.get("Contents", [])]
                found += keys
                if not keys or not (start or page["IsTruncated"]):
                    break
                after = keys[-1]
        return found[:limit]

    async def sweep(self, idle_seconds: float) -> None:
        folder = f"{self._prefix}blobs/"
        with self._translated():
            # Not by prefix, which MinIO takes for a whole key.
            async for page in self._client.get_paginator("list_multipart_uploads").paginate(
                Bucket=self._bucket
            ):
                for upload in page.get("Uploads", []):
                    old = upload["Initiated"].timestamp() <= time.time() - idle_seconds
                    if old and upload["Key"].startswith(folder):
                        key = upload["Key"].removeprefix(self._prefix)
                        await self._ask(
                            "abort_multipart_upload", key, ("NoSuchUpload",), UploadId=upload["UploadId"]
                        )

    async def _send(
        self, method: str, key: str, data: bytes, expected: tuple[str | int, ...] = (), **options: Any
    ) -> Any:
        digest = await asyncio.to_thread(lambda: hashlib.md5(data, usedforsecurity=False).digest())
        checksum = base64.b64encode(digest).decode()
        return await self._ask(method, key, expected, Body=io.BytesIO(data), ContentMD5=checksum, **options)

    async def _ask(self, method: str, key: str, expected: tuple[str | int, ...] = (), **options: Any) -> Any:
        """The reply, or None for an error with one of the expected codes or statuses."""
        with self._translated():
            try:
                return await getattr(self._client, method)(
                    Bucket=self._bucket, Key=self._prefix + key, **options
                )
            except ClientError as error:
                code = error.response["Error"].get("Code")
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if code in _FULL or (code not in expected and status not in expected):
                    raise
        return None

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (ClientError, *_BROKEN) as error:
            if isinstance(error, ClientError) and error.response["Error"].get("Code") in _FULL:
                raise NoCapacity(f"cannot write to the bucket {self._bucket}: it is full") from None
            raise Unavailable(f"cannot use the bucket {self._bucket}: {str(error) or repr(error)}") from None


@contextlib.contextmanager
def _closing(reply: Any) -> Iterator[Any]:
    """Gives the connection back to the pool, or closes it if the body was not read to its end."""
    try:
        yield reply["Body"]
    finally:
        reply["Body"].release()


async def _read_exactly(body: Any, count: int) -> bytes:
    pieces = []
    while count:
        if not (data := await body.read(count)):
            raise ConnectionError("a download ended early")
        pieces.append(data)
        count -= len(data)
    return b"".join(pieces)


async def _parts(pieces: AsyncIterator[bytes], size: int) -> AsyncIterator[bytes]:
    """All of one size but the last, as some services demand."""
    held: list[bytes] = []
    room = size
    async for data in pieces:
        while len(data) >= room:
            yield b"".join([*held, data[:room]])
            held, data, room = [], data[room:], size
        held.append(data)
        room -= len(data)
    if room < size:
        yield b"".join(held)
