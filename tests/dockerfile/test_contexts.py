"""Which files `aenv build` sends, and how."""

import contextlib
import io
import os
import random
import socket
import tarfile
import tempfile
from pathlib import Path

import pytest

from aenv_cli.client import contexts
from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.errors import InvalidArgument

NOBODY = 65534


@pytest.fixture
def context():
    """Its path is short enough for a socket, and any user can enter it."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def write(context, *names):
    for name in names:
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_bytes(os.fsencode(name))


def pack(context, instructions="COPY . /"):
    """The archive's bytes, and whether it is partial."""
    wanted, target = contexts.named_in(Dockerfile.parse(f"FROM a\n{instructions}")), io.BytesIO()
    is_partial = contexts.pack(context, contexts.ignored(context / "Dockerfile", context), wanted, target)
    return target.getvalue(), is_partial


def members(context, instructions="COPY . /"):
    with tarfile.open(fileobj=io.BytesIO(pack(context, instructions)[0])) as archive:
        return {member.name: member for member in archive}


@contextlib.contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


ALL = "[id] a.txt b.txt src src/lib src/lib/x.c src/y.c"


@pytest.mark.parametrize(
    ("instructions", "sent"),
    [
        ("RUN make", ""),
        ("COPY . /", ALL),
        ("COPY ./a.txt ../src/lib/ /", "a.txt src src/lib src/lib/x.c"),
        ("ADD *.txt https://host.test/src /", "a.txt b.txt"),
        ("COPY --parents */./*.c /", "[id] a.txt b.txt src src/y.c"),
        ("COPY --from=other src /", ""),
        ("COPY <<a.txt /\na.txt", ""),
        ("ONBUILD COPY b.txt /", "b.txt"),
        ("RUN --mount=source=[id],target=/a --mount=type=cache,target=/b make", "[id]"),
        ("RUN --mount=type=$kind,source=a.txt make", "a.txt"),
        ("RUN --mount=target=/a make", ALL),
        ("COPY $name /", ALL),
        ("COPY --parents **/x.c /", ALL),
    ],
)
def test_only_the_files_that_a_build_can_use_are_sent(context, instructions, sent):
    write(context, "a.txt", "b.txt", "[id]", "src/lib/x.c", "src/y.c")
    assert list(members(context, instructions)) == sent.split()
    assert pack(context, instructions)[1] == (sent != ALL)


@pytest.mark.parametrize("source", ["link", "link/a"])
def test_a_source_that_leads_through_a_link_gets_its_target(context, source):
    write(context, "real/a")
    (context / "link").symlink_to("real")
    assert list(members(context, f"COPY {source} /")) == ["link", "real", "real/a"]


@pytest.mark.parametrize(
    ("ignore", "sent"),
    [
        ("# a.txt\n\n  /b.txt\t\n./src/lib/", "a.txt src src/y.c"),
        ("src\n! /src/lib/*.c", "a.txt b.txt src src/lib src/lib/x.c"),
        ("*\n!*.txt\nb*", "a.txt"),
        ("**/*.c\n.\n/", "a.txt b.txt src src/lib"),
    ],
)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_ignored_files_stay_behind(context, ignore, sent, encoding, newline):
    write(context, "a.txt", "b.txt", "src/lib/x.c", "src/y.c")
    (context / ".dockerignore").write_text(f"{ignore}\n.dockerignore", encoding, newline=newline)
    assert list(members(context)) == sent.split()
    assert not pack(context)[1]


def test_the_dockerfiles_own_ignore_file_wins(context):
    write(context, "a", "b")
    (context / ".dockerignore").write_text("a")
    (context / "Dockerfile.dockerignore").write_text("b\n*ignore")
    assert list(members(context)) == ["a"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"a\n[b\n", r"line 2: the pattern '\[b' has a lone \["),
        (b"a\n\n!\n", "line 3: the pattern ! names nothing"),
        ("a\n".encode("utf-16-le"), "line 1: it holds a NUL"),
        (b"# secrets\r.env\r", "its lines end in CR"),
        (b"#" * (1 << 20) + b"\n", "it is over 1 MiB"),
        ((b"a**" * 4 + b"a*" * 2000 + b"\n") * 9, r"line \d: its patterns expand to over"),
    ],
    ids=["class", "exception", "no BOM", "CR", "size", "expansion"],
)
def test_a_wrong_ignore_file_is_named(context, data, cause):
    (context / ".dockerignore").write_bytes(data)
    with pytest.raises(InvalidArgument, match=f"^{context}/.dockerignore: {cause}"):
        pack(context)


def test_every_kind_of_file_is_packed(context):
    write(context, "file")
    os.chown(context / "file", os.getuid() or NOBODY, -1)
    (context / "file").chmod(0o4751)
    (context / "hard").hardlink_to(context / "file")
    (context / "soft").symlink_to("/nowhere")
    (context / "empty").mkdir()
    os.mkfifo(context / "pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(context / "socket"))
    found = members(context)
    assert {name: (it.type, it.linkname, it.size) for name, it in found.items()} == {
        "empty": (tarfile.DIRTYPE, "", 0),
        "file": (tarfile.REGTYPE, "", 4),
        "hard": (tarfile.LNKTYPE, "file", 0),
        "pipe": (tarfile.FIFOTYPE, "", 0),
        "socket": (tarfile.REGTYPE, "", 0),
        "soft": (tarfile.SYMTYPE, "/nowhere", 0),
    }
    assert found["file"].mode == 0o4751
    assert {(it.uid, it.gid) for it in found.values()} == {(0, 0)}
    assert members(context, "COPY hard /")["hard"].size == 4


def test_names_need_not_be_utf_8(context):
    kept, ignored = os.fsdecode(b"caf\xe9\nbar"), os.fsdecode(b"th\xe9")
    write(context, kept, ignored)
    (context / ".dockerignore").write_bytes(b"th\xe9\n.*")
    assert list(members(context)) == [kept]


@pytest.mark.parametrize(("name", "verb"), [("private/key", "pack"), ("private", "list")])
def test_an_unreadable_file_fails_the_build_only_if_it_is_needed(context, name, verb):
    write(context, "a", "private/key")
    (context / name).chmod(0)
    with without_privileges():
        assert list(members(context, "COPY a /")) == ["a"]
        with pytest.raises(InvalidArgument, match=f"cannot {verb} {context / name}: Permission denied"):
            pack(context)
    (context / ".dockerignore").write_text("private\n.*\n!**/a")
    with without_privileges():
        assert list(members(context)) == ["a"]


def test_a_tree_may_be_deeper_than_pythons_stack(context):
    folders = [f"{context}/{'d/' * depth}" for depth in range(1, 1101)]
    for folder in folders:
        os.mkdir(folder)
    try:
        assert len(members(context)) == len(folders)
    finally:
        for folder in reversed(folders):
            os.rmdir(folder)


def test_the_same_files_give_the_same_archive_and_keep_their_times(context):
    names, archives = [f"folder/{number}" for number in range(50)], []
    for seed in range(2):
        copy = context / str(seed)
        write(copy, *random.Random(seed).sample(names, len(names)))
        for name in ("folder", *names):
            os.utime(copy / name, (seed, 1000))
        archives.append(pack(copy))
    assert archives[0] == archives[1]
    os.utime(copy / names[0], (0, 2000.5))
    assert members(copy)[names[0]].mtime == 2000.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_dockerfile_is_read_as_editors_save_it(context, encoding, newline):
    (context / "Dockerfile").write_text("#escape=`\nFROM\ta\nRUN é `\n\tb", encoding, newline=newline)
    text, file = contexts.read_dockerfile(context / "Dockerfile")
    assert file.stages[0].instructions[0].text == "é \tb"
    assert Dockerfile.parse(text) == file


def test_only_a_comment_may_be_in_another_encoding(context):
    path = context / "Dockerfile"
    path.write_text("# Café\nFROM a\n", "latin-1")
    assert contexts.read_dockerfile(path)[0] == "# Caf?\nFROM a\n"
    path.write_text("# Café\nFROM a\nRUN <<A\ncafé\nA", "latin-1")
    with pytest.raises(InvalidArgument, match="line 3: it is not UTF-8"):
        contexts.read_dockerfile(path)
