"""Debian's docker-registry, in the test run's own network namespace."""

import functools
import gzip
import hashlib
import json
import socket
import subprocess

import httpx

from aenv_nodelet.layers.registry.oci import ARCHITECTURE
from tests.framework import layers
from tests.framework.waiting import until
from tests.images.prepare import program

INDEX = "application/vnd.oci.image.index.v1+json"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def describe(media_type, data, **more):
    return {"mediaType": media_type, "digest": digest(data), "size": len(data), **more}


def fast_gzip(data):
    return gzip.compress(data, 1, mtime=0)


def image(tars, compress=fast_gzip, architecture=ARCHITECTURE, diff_ids=None, annotate=None, **run):
    """The manifest, and the blobs that it names. `run` holds Env, User and WorkingDir."""
    rootfs = {"type": "layers", "diff_ids": diff_ids or list(map(digest, tars))}
    config = json.dumps(
        {"os": "linux", "architecture": architecture, "config": run, "rootfs": rootfs}
    ).encode()
    blobs = list(map(compress, tars))
    kinds = [LAYER + {b"\x1f\x8b": "+gzip", b"\x28\xb5": "+zstd"}.get(blob[:2], "") for blob in blobs]
    described = list(map(describe, kinds, blobs))
    for descriptor in described if annotate else ():
        descriptor["annotations"] = annotate(descriptor)
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": describe(CONFIG, config),
        "layers": described,
    }
    return json.dumps(manifest).encode(), [config, *blobs]


class Registry:
    def __init__(self, folder, host="127.0.0.1", **settings):
        """`settings` are sections of its config. Those that share a folder hold the same images."""
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
        self.address = f"{host}:{port}"
        self.folder = folder
        self._log = folder / f"{port}.log"
        config = {"version": "0.1", "log": {"level": "error"}, **settings}
        config["storage"] = {"filesystem": {"rootdirectory": str(folder)}}
        config["http"] = {"addr": self.address, **settings.get("http", {})}
        (folder / f"{port}.yml").write_text(json.dumps(config))
        with self._log.open("wb") as log:
            command = [program("docker-registry"), "serve", folder / f"{port}.yml"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        self._http = httpx.Client(base_url=f"http://{self.address}/v2/", timeout=300)

        def listens():
            assert self._process.poll() is None, self._log.read_text()
            with socket.socket() as probe:
                return probe.connect_ex((host, port)) == 0

        until(listens, "the registry listens")

    def stop(self):
        self._http.close()
        self._process.kill()
        self._process.wait()

    @functools.cached_property
    def tiny(self):
        return self.push("library/tiny:1", [layers.busybox()])

    @functools.cached_property
    def debian(self):
        return self.push("library/debian:1", [layers.debian()])

    def push(self, name, tars, **options):
        """`name` is repository:tag, and the options are those of `image`. Returns the reference."""
        manifest, blobs = image(tars, **options)
        repository = name.partition(":")[0]
        for blob in blobs:
            upload = self._http.post(f"{repository}/blobs/uploads/").raise_for_status().headers["Location"]
            self._http.put(f"{upload}&digest={digest(blob)}", content=blob).raise_for_status()
        return self._name(name, MANIFEST, manifest)

    def push_index(self, name, tars_by_architecture):
        entries = []
        for architecture, tars in tars_by_architecture.items():
            self.push(f"{name}-{architecture}", tars, architecture=architecture)
            manifest, _ = image(tars, architecture=architecture)
            entries.append(
                describe(MANIFEST, manifest, platform={"os": "linux", "architecture": architecture})
            )
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}
        return self._name(name, INDEX, json.dumps(index).encode())

    def blob_file(self, data):
        """Where the registry keeps a blob, for a test to damage."""
        name = digest(data).removeprefix("sha256:")
        return self.folder / "docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def downloads(self, data):
        """The size of each answer that it has given to a GET of this blob."""
        lines = [line.split() for line in self._log.read_text().splitlines() if '"GET ' in line]
        path = f"/blobs/{digest(data)}"
        return [int(words[9]) for words in lines if words[6].endswith(path)]

    def _name(self, name, media_type, document):
        path = name.replace(":", "/manifests/")
        self._http.put(path, content=document, headers={"Content-Type": media_type}).raise_for_status()
        return f"{self.address}/{name}"
