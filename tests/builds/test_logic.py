"""The parts of a build that need no guest."""

import io
import os
import random
import subprocess
import tarfile

import pytest

from aenv_core.errors import InvalidArgument
from aenv_envd.building import copy
from aenv_envd.errors import Refusal
from aenv_envd.system.accounts import User
from aenv_nodelet.builds.variables import expand
from aenv_nodelet.envd.transcript import MAX_LINE_BYTES, Transcript

VARIABLES = {"A": "a.tar.gz", "EMPTY": "", "LOOP": "$A"}
OWNER = User("someone", 12, 34, "/")


def test_variables_expand_as_a_shell_has_them():
    choose = random.Random(1).choice

    def text(depth):
        name, operator = choose([*VARIABLES, "UNSET"]), choose([":-", "-", ":+", "+"])
        trimmed = f"${{A{choose(['#', '##', '%', '%%'])}{choose(['*.', '.*', 'a', '?', '*'])}}}"
        forms = ["x", "/", " ", r"\$", f"${name}/", f"${{{name}}}", trimmed]
        forms += [f"${{{name}{operator}{text(depth - 1)}}}"] * 3 if depth else []
        return "".join(choose(forms) for _ in range(choose([0, 1, 2, 3])))

    texts = [text(2) for _ in range(500)]
    script = "".join(f'printf "%s\\n" "{one}"\n' for one in texts)
    shell = subprocess.run(
        ["/bin/sh"], input=script, env=VARIABLES, capture_output=True, text=True, check=True
    )
    assert [expand(one, VARIABLES) for one in texts] == shell.stdout.splitlines()


@pytest.mark.parametrize("text", ["$(id) `id`", "100% $ $1", '{"a": {}}', r"C:\dir", "'\""])
def test_other_text_stays_as_it_is(text):
    assert expand(text, VARIABLES) == text


@pytest.mark.parametrize(
    "text", ["${A", "${}", "${A/a/b}", "${EMPTY:?}", "${A:-" * 99 + "}" * 99, "$A" * 20_000]
)
def test_what_cannot_be_expanded_is_refused(text):
    with pytest.raises(InvalidArgument):
        expand(text, VARIABLES)


def test_lines_are_the_same_wherever_the_output_is_split():
    generator = random.Random(2)
    for _ in range(300):
        pieces = ["a", "é", "\n", "\r", "\r\n", "\x1b[1m", "\x07", " "]
        data = "".join(generator.choices(pieces, k=30)).encode()
        results = []
        for size in (len(data), generator.randint(1, 5)):
            transcript = Transcript((lines := []).append)
            for start in range(0, len(data), size):
                transcript.write("stdout", data[start : start + size])
            transcript.finish()
            results.append(lines)
        assert results[0] == results[1], data
        assert set("".join(lines)) <= set("aé ")


def test_a_line_with_no_end_is_passed_on_in_parts():
    transcript = Transcript((lines := []).append)
    for _ in range(100):
        transcript.write("stdout", b"x" * 1000)
    assert len("".join(lines)) > 100_000 - MAX_LINE_BYTES >= max(map(len, lines))


def archive(*names):
    """A name that ends in "/" is a folder, and "a>b" is a link."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(name.partition(">")[0])
            member.linkname = name.partition(">")[2]
            member.type = (
                tarfile.SYMTYPE if ">" in name else tarfile.DIRTYPE if name.endswith("/") else member.type
            )
            tar.addfile(member)
    return io.BytesIO(data.getvalue())


@pytest.mark.parametrize(
    ("source", "names", "destination", "files"),
    [
        ("a/f", ["a/f"], "new/g", ["new/g"]),
        ("./a/f", ["a/f"], "new/", ["new/f"]),
        ("f", ["f"], "usr/bin", ["usr/bin/f"]),
        ("a/", ["a/", "a/f", "a/b/", "a/b/.g"], "new", ["new/b/.g", "new/f"]),
        (".", ["./", "f"], "new", ["new/f"]),
        ("root", ["root/", "root/bin/", "root/bin/f"], "", ["usr/bin/f"]),
        ("a/*", ["a/f", "a/b/", "a/b/g"], "new", ["new/b/g", "new/f"]),
        ("a/**/*.py", ["a/b/f.py"], "new", ["new/b/f.py"]),
        ("app-*.jar", ["app-1.jar"], "app.jar", ["app.jar"]),
        ("*.txt", ["f.txt"], "new/", ["new/f.txt"]),
        (r"\[id\]/f", ["[id]/f"], "g", ["g"]),
    ],
)
def test_files_go_where_the_step_says(tmp_path, source, names, destination, files):
    root, stage = tmp_path / "root", tmp_path / "stage"
    (root / "usr/bin").mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    copy.unpack(archive(*names), str(stage), OWNER, None)
    copy.place(str(stage), source, str(root / destination), OWNER, into=destination.endswith("/"))
    found = sorted(os.path.join(folder, name) for folder, _, inside in os.walk(root) for name in inside)
    assert found == [str(root / name) for name in files]
    assert {os.stat(path).st_uid for path in found} == {12}
    assert ((root / "bin").is_symlink(), (root / "usr/bin").stat().st_uid) == (True, 0)


@pytest.mark.parametrize("names", [["../f"], ["a/../../f"], ["a>..", "a/f"], ["a>../f", "a"]])
def test_an_archive_writes_nothing_outside_its_folder(tmp_path, names):
    with pytest.raises(Refusal):
        copy.unpack(archive(*names), str(tmp_path / "stage"), OWNER, None)
    assert not (tmp_path / "f").exists()
