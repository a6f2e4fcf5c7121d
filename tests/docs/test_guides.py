"""Runs the code blocks of docs/guides/ in order, as a reader would, against a real cluster.

A `text` block is what the block before it prints, and a block with none must print nothing. In a `text`
block `...` stands for the rest of a line or, alone on its line, for any number of lines.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.framework.waiting import SCALE

ROOT = Path(__file__).parents[2]
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# The test registry's image stands in for this one.
PUBLIC_IMAGE = "docker.io/library/busybox:latest"


def steps(page):
    """The language, code and promised output of each block that is to run."""
    found = []
    for language, text in FENCE.findall(page):
        if language == "text":
            assert found[-1][2] == "", "two outputs follow one block"
            found[-1][2] = text
        else:
            assert language in ("sh", "python"), f"a block in {language!r} would never run"
            found.append([language, text, ""])
    return found


def matches(promised, printed):
    """Runs of blanks count as one, as a table's columns are as wide as their content."""

    def lines(text):
        return [" ".join(line.split()) for line in text.strip().splitlines()]

    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in lines(promised)
    )
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in lines(printed))) is not None


class Reader:
    """One shell and one Python session, which sees the shell's variables."""

    def __init__(self, folder, monkeypatch):
        self._variables = folder / "variables"
        self._monkeypatch = monkeypatch
        self._session = {}
        (folder / "work").mkdir()
        monkeypatch.chdir(folder / "work")
        monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def sh(self, code):
        script = f'{code}\nenv -0 > "{self._variables}"'
        done = subprocess.run(
            ["bash", "-aeuo", "pipefail", "-c", script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        for variable in self._variables.read_text().split("\0")[:-1]:
            self._monkeypatch.setenv(*variable.split("=", 1))
        return done.stdout

    def python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, self._session)
        return printed.getvalue()


@pytest.fixture
def reader(tmp_path, monkeypatch):
    return Reader(tmp_path, monkeypatch)


@pytest.fixture
def empty_home(monkeypatch):
    """For a guide that starts its own cluster, which is stopped even if the guide fails halfway."""
    home = tempfile.mkdtemp(prefix="aenv-test-")
    monkeypatch.setenv("AENV_HOME", home)
    monkeypatch.setenv("AENV_NODE_RUNTIME", "container")
    monkeypatch.setenv("AENV_DEADLINE_SCALE", str(SCALE))
    yield
    subprocess.run([sys.executable, "-Pm", "aenv_cli", "down", "--force"], check=True)
    shutil.rmtree(home)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_prints_what_it_says(guide, reader, request):
    blocks = steps(guide.read_text())
    first = blocks[0][1]
    if first.startswith("aenv up"):
        request.getfixturevalue("empty_home")
    elif PUBLIC_IMAGE in first:
        alias = f"{PUBLIC_IMAGE}={request.getfixturevalue('registry').tiny},e2bdev/base=template:base"
        request.getfixturevalue("own_cluster")(AENV_IMAGES_ALIASES=alias)
    else:
        request.getfixturevalue("cluster")

    for language, code, promised in blocks:
        printed = getattr(reader, language)(code)
        assert matches(promised, printed), f"{code}\nprinted:\n{printed}\nand not:\n{promised}"


def test_the_readmes_example_runs(cluster, reader):
    [code] = [code for language, code, _ in steps((ROOT / "README.md").read_text()) if language == "python"]

    assert reader.python(code).split() == ["prepared"] * 4
    assert [row["state"] for row in cluster.api.get("/v2/sandboxes").json()] == ["paused"]


@pytest.mark.parametrize(
    ("promised", "printed", "expected"),
    [
        ("a  ...  c\n", "a b b c\n", True),
        ("...\nb\n", "a\na\nb\n", True),
        ("...\nb\n", "b\n", True),
        ("a ...\n", "a b\nc\n", False),
        ("1.0\n", "100\n", False),
        ("a\n", "", False),
        ("", "a\n", False),
    ],
)
def test_only_the_dots_stand_for_other_output(promised, printed, expected):
    assert matches(promised, printed) is expected
