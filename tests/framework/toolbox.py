"""The template `toolbox`: Debian with the programs that agents really use. Running this module fetches it."""

import asyncio
import functools
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

from aenv_cli.setup import debian, ext4
from aenv_cli.setup.cache import Piece
from aenv_cli.setup.programs import contained, run, silent
from aenv_core import blobs
from aenv_core.config import load_settings
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_core.v1.store_pb2 import Layer, LayerStack, Manifest, PutRefRequest, Recipe, Ref
from aenv_core.v1.store_pb2_grpc import StoreStub
from overlaybd import pack_sparse

NAME = "toolbox"
DISK_SIZE = 4 << 30
PACKAGES = [
    *("asciinema", "busybox", "gcc", "gcc-multilib", "git", "less", "make", "postgresql", "procps"),
    *("python3-pytest", "strace", "sudo", "tmux", "vim-tiny"),
]
_CUSTOMISE = """
useradd --uid 1000 --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
echo '127.0.0.1 localhost' >/etc/hosts
cd /usr/lib
rm -r x86_64-linux-gnu/lib{LLVM,z3}* postgresql/*/lib/{bitcode,llvm*} ../share/{doc,locale}/*
"""


def _build(draft, work, report):
    options = ["--variant=minbase", f"--include={','.join(PACKAGES)}", "--dpkgopt=force-unsafe-io"]
    debian.bootstrap(debian.STABLE, options, tree := work / "tree", report)
    run(contained(["chroot", tree, "bash", "-ec", _CUSTOMISE]), "prepare the toolbox")
    ext4.make_root_disk(tree, work / "image", DISK_SIZE)
    pack_sparse(work / "image", draft / f"{(layer_id := str(uuid.uuid4()))}.lsmt", layer_id)
    shutil.move(tree, draft / "tree")


PIECE = Piece.of(load_settings().cache / "tests", NAME, "The toolbox", [PACKAGES, _CUSTOMISE], _build)


def add_to(cluster, name=NAME, piece=PIECE):
    """Returns the template's name. It goes straight into the store: an emulated node is slow to convert."""

    async def put():
        (file,) = piece.folder.glob("*.lsmt")
        async with cluster.connect("store") as connection:
            store = connection.stub(StoreStub)
            layer = Layer(id=file.stem, blob=await blobs.upload(store, file))
            manifest = Manifest(
                format_version=1,
                resources=Resources(cpu_count=1, memory_mib=512, disk_mib=DISK_SIZE >> 20),
                recipe=Recipe(user="user"),
                disk=LayerStack(size=DISK_SIZE, layers=[layer], template_layers=1),
            )
            digest = (await store.PutManifest(manifest)).digest
            ref = Ref(name=f"templates/{name}:default", manifest=digest, labels={"template_id": name})
            await store.PutRef(PutRefRequest(ref=ref))

    if cluster.api.get(f"/templates/aliases/{name}").status_code == 404:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, put()).result()
    return name


@functools.cache
def compiled(source, *options):
    """A static program, built here with the toolbox's compiler, which is slow in an emulated guest."""
    script = 'out=$(mktemp); trap "rm $out" EXIT; gcc -xc -static -pthread -O1 -o $out "$@" -; cat $out'
    command = ["chroot", PIECE.folder / "tree", "sh", "-ec", script, "sh", *options]
    return subprocess.run(command, input=source.read_bytes(), stdout=subprocess.PIPE, check=True).stdout


if __name__ == "__main__" and not PIECE.folder.exists():
    print(f"Fetching {PIECE.folder}", flush=True)
    PIECE.folder.parent.mkdir(parents=True, exist_ok=True)
    PIECE.make(silent)
