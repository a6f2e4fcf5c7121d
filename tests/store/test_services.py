"""The backend `oss` on services that are nearly S3, and with no more rights than the manual grants."""

import asyncio
import json
import re
import socket
from pathlib import Path

import boto3
import pytest

from aenv_core.config import load_settings
from aenv_core.errors import AlreadyExists, NoCapacity, Unavailable, Unsupported
from aenv_core.v1 import store_pb2 as pb
from aenv_store import layout, server
from aenv_store.backends import oss
from tests.store.fake_services import HOST, FakeAlibaba, FakeGoogle, FakeService, FakeTencent, Refused
from tests.store.storages import PASSWORD, USER
from tests.store.stores import MIB, content, describe, put, put_manifest, put_ref, read

MANUAL = Path(__file__).parents[2] / "docs/internals/repository.md"


@pytest.fixture
def front(stores, bucket, monkeypatch):
    """Puts a fake service before the bucket, under a name that has a name for each bucket below it."""
    resolve = socket.getaddrinfo

    def resolve_here(host, *rest, **options):
        return resolve("127.0.0.1" if host.endswith(HOST) else host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_here)
    return lambda kind: stores.stack.enter_async_context(kind(bucket))


def opened(stores, bucket, **overrides):
    return server.open_backend(load_settings(stores.variables(bucket, **overrides)))


@pytest.mark.parametrize("kind", [FakeAlibaba, FakeGoogle, FakeTencent])
async def test_one_replica_wins_a_name_on_each_service(stores, bucket, front, kind):
    service = await front(kind)
    replicas = [await stores.start(bucket, **service.settings) for _ in range(2)]
    assert bucket.keys() == ["layout"]
    manifest = await put_manifest(replicas[0])
    racers = (put_ref(replicas[n % 2], "a:b/c", manifest, if_absent=True, racer=str(n)) for n in range(8))
    results = await asyncio.gather(*racers, return_exceptions=True)
    winners = [result for result in results if not isinstance(result, AlreadyExists)]
    assert len(winners) == 1
    assert list((await replicas[1].ListRefs(pb.ListRefsRequest())).refs) == winners

    blob = await put(replicas[0], data := content(9 * MIB))
    assert describe(await read(replicas[1], blob)) == blob
    assert await read(replicas[1], blob, 5 * MIB, 9) == data[5 * MIB :][:9]


async def test_a_service_that_ignores_every_condition_is_refused(stores, bucket, front):
    service = await front(FakeService)
    with pytest.raises(
        Unsupported, match=f"bucket {bucket.name} at http://{HOST}.*If-None-Match.*versioning"
    ):
        await stores.start(bucket, **service.settings)
    assert bucket.keys() == []


async def test_versioning_that_is_turned_on_later_stops_conditional_writes(
    stores, bucket, front, monkeypatch
):
    monkeypatch.setattr(oss, "TRUST_SECONDS", 0)
    service = await front(FakeAlibaba)
    async with opened(stores, bucket, **service.settings) as backend:
        assert await backend.put("key", b"first", if_absent=True)
        service.has_versions = True
        with pytest.raises(Unsupported, match="versioning"):
            await backend.put("key", b"second", if_absent=True)
    assert bucket.read("key") == b"first"


async def test_a_full_bucket_opens_so_that_it_can_be_emptied(stores, bucket, front):
    def refuse(_):
        raise Refused(400, "QuotaExceeded")

    service = await front(FakeTencent)
    service.is_conditional = refuse
    async with opened(stores, bucket, **service.settings) as backend:
        with pytest.raises(NoCapacity):
            await backend.put("key", b"first", if_absent=True)
        del service.is_conditional
        assert [await backend.put("key", data, if_absent=True) for data in (b"1", b"2")] == [True, False]


async def test_a_range_that_the_service_ignores_gives_no_wrong_byte(stores, bucket, front):
    bucket.write("key", b"0123456789")
    async with opened(stores, bucket, **(await front(FakeAlibaba)).settings) as backend:
        for start, stop, wanted in [(2, 6, b"2345"), (0, 99, b"0123456789"), (7, 99, b"789"), (10, 99, b"")]:
            assert b"".join([data async for data in backend.read("key", start, stop, 3)]) == wanted


async def test_deletions_that_race_are_no_error(stores, bucket, front):
    bucket.write("key", b"data")
    async with opened(stores, bucket, **(await front(FakeGoogle)).settings) as backend:
        assert any(await asyncio.gather(*(backend.delete("key") for _ in range(8))))


@pytest.mark.parametrize("if_absent", [False, True])
async def test_a_write_that_is_denied_in_a_race_with_a_deletion_is_made_again(
    stores, bucket, front, if_absent
):
    """MinIO denies a write if the last other key in its folder is deleted at that moment."""
    service = await front(FakeTencent)
    authenticate, denials = service.authenticate, []

    def deny_twice(request):
        is_write = request.method == "PUT" or (request.method == "POST" and "uploadId" in request.query)
        if is_write and denials.count(request.raw_path) < 2:
            denials.append(request.raw_path)
            raise Refused(403, "AccessDenied")
        authenticate(request)

    async def pieces():
        yield large

    large = content(oss.PART_BYTES + 1)
    service.authenticate = deny_twice
    async with opened(stores, bucket, **service.settings) as backend:
        assert await backend.put("refs/small", b"data", if_absent=if_absent)
        await backend.put_stream("blobs/large", len(large), pieces())
    assert (bucket.read("refs/small"), describe(bucket.read("blobs/large"))) == (b"data", describe(large))


async def test_the_manuals_policy_is_enough_and_each_action_in_it_is_needed(
    stores, bucket, minio, monkeypatch
):
    policy = re.search(r"```json\n(.*?)```", MANUAL.read_text(), re.S)[1]
    policy = policy.replace("BUCKET", bucket.name).replace("PREFIX", bucket.settings["prefix"])
    keys = {"aws_access_key_id": USER, "aws_secret_access_key": PASSWORD}
    tokens = boto3.client("sts", endpoint_url=minio.url, region_name="us-east-1", **keys)

    async def use_everything(without):
        granted = json.loads(policy)
        for statement in granted["Statement"]:
            statement["Action"] = [action for action in statement["Action"] if action != without]
        role = {
            "RoleArn": "arn:minio:iam:::role/any",
            "RoleSessionName": "aenv",
            "Policy": json.dumps(granted),
        }
        credentials = tokens.assume_role(**role)["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])

        async def pieces():
            yield bytes(oss.PART_BYTES + 1)

        minio.client.create_multipart_upload(Bucket=bucket.name, Key="team/aenv/blobs/abandoned")
        async with opened(stores, bucket, access_key_id="", secret_access_key="") as backend:
            await layout.claim(backend)
            assert await backend.keys("blobs/", "", 9) == []
            await backend.sweep(-60)
            await backend.put_stream("blobs/large", oss.PART_BYTES + 1, pieces())
            assert [data async for data in backend.read("blobs/large", 1, 3, 9)] == [bytes(2)]
            assert [await backend.delete("blobs/large") for _ in range(2)] == [True, False]

    @stores.stack.callback
    def abort_the_rest():
        """MinIO would list them in other tests' buckets too."""
        for upload in bucket.unfinished():
            minio.client.abort_multipart_upload(
                Bucket=bucket.name, Key=upload["Key"], UploadId=upload["UploadId"]
            )

    await use_everything(without=None)
    assert bucket.unfinished() == []
    for action in re.findall(r'"(s3:\w+)"', policy):
        with pytest.raises(Unavailable, match=r"AccessDenied|403"):
            await use_everything(without=action)
