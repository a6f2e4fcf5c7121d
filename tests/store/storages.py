"""The two kinds of storage, each with a way round the store, to look at objects and to damage them."""

import os
import secrets
import socket
import subprocess

import boto3
import httpx
import pytest

from tests.framework.folders import file_sizes
from tests.framework.waiting import until
from tests.store.prepare import LACKING, REQUIRED, minio

USER, PASSWORD = "aenv-tests", "not-a-real-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Folder:
    def __init__(self, path):
        self.path = path
        self.settings = {"path": str(path)}

    def keys(self):
        return sorted(str(path.relative_to(self.path)) for path in file_sizes(self.path))

    def open(self, key):
        return (self.path / key).open("rb")

    def read(self, key):
        return (self.path / key).read_bytes()

    def write(self, key, data):
        (self.path / key).write_bytes(data)

    def delete(self, key):
        (self.path / key).unlink()

    def unfinished(self):
        return list(self.path.glob("drafts/*"))


class Minio:
    def __init__(self, path):
        if not minio():
            (pytest.fail if REQUIRED else pytest.skip)(LACKING)
        self.port = free_port()
        variables = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(path)}
        variables |= {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "1",
            "PATH": os.environ["PATH"],
        }
        command = [minio(), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", path / "data"]
        self._process = subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL)
        self.url = f"http://127.0.0.1:{self.port}"
        keys = {"aws_access_key_id": USER, "aws_secret_access_key": PASSWORD}
        self.client = boto3.client("s3", endpoint_url=self.url, region_name="us-east-1", **keys)

    def wait(self):
        def ready():
            try:
                return httpx.get(f"{self.url}/minio/health/cluster").is_success
            except httpx.TransportError:
                return False

        until(ready, "MinIO is ready", seconds=90)

    def stop(self):
        self._process.kill()
        self._process.wait()


class Bucket:
    def __init__(self, server):
        self._client, self.name = server.client, f"b{secrets.token_hex(8)}"
        self._client.create_bucket(Bucket=self.name)
        self.settings = {
            "backend": "oss",
            "bucket": self.name,
            "region": "us-east-1",
            "endpoint": server.url,
            "prefix": "team/aenv",
            "addressing_style": "path",
            "access_key_id": USER,
            "secret_access_key": PASSWORD,
        }

    def keys(self):
        listed = self._client.list_objects_v2(Bucket=self.name).get("Contents", [])
        assert all(item["Key"].startswith("team/aenv/") for item in listed)
        return [item["Key"].removeprefix("team/aenv/") for item in listed]

    def open(self, key):
        return self._client.get_object(Bucket=self.name, Key=f"team/aenv/{key}")["Body"]

    def read(self, key):
        return self.open(key).read()

    def write(self, key, data):
        self._client.put_object(Bucket=self.name, Key=f"team/aenv/{key}", Body=data)

    def delete(self, key):
        self._client.delete_object(Bucket=self.name, Key=f"team/aenv/{key}")

    def unfinished(self):
        return self._client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
