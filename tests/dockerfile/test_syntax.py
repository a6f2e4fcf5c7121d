"""From a Dockerfile's text to its instructions and stages."""

import random

import pytest

from aenv_core.dockerfile import syntax
from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.errors import InvalidArgument, NotFound


def only(text):
    (instruction,) = syntax.parse(text)
    return instruction


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("  run\t make  all  ", "make  all"),
        ("RUN make \\\n  all", "make   all"),
        ("RUN ma\\ \t\r\nke\r\n", "make"),
        ("RUN make \\\n  # a remark \\\n\n all", "make  all"),
        ("RUN make # no remark", "make # no remark"),
        ("RUN make \\", "make"),
        ("RUN echo \\\\\n", "echo \\\\"),
        ("# a remark \\\nRUN make", "make"),
        ("\ufeff# Escape = `\nRUN dir `\nc:\\", "dir c:\\"),
        ("# syntax=docker.io/docker/dockerfile:1.7-labs\n# check=skip=all\n#escape=`\nRUN a`\nb", "ab"),
        ("# a remark\n# escape=`\nRUN a\\\nb", "ab"),
        ("RUN -- --version", "--version"),
    ],
)
def test_lines_join_into_one_instruction(text, command):
    assert (only(text).keyword, only(text).flags, only(text).text) == ("RUN", (), command)


@pytest.mark.parametrize(
    ("text", "flags", "operands"),
    [
        ("COPY --link --chown=a:b x y", ("--link", "--chown=a:b"), ["x", "y"]),
        ("COPY --exclude='a b' --exclude=c\\ d x y", ("--exclude=a b", "--exclude=c d"), ["x", "y"]),
        ("COPY --exclude='it\\'s so' x y", ("--exclude=it's so",), ["x", "y"]),
        ("COPY x --link y", (), ["x", "--link", "y"]),
        ('COPY ["a b", "\\u00e9"]', (), ["a b", "é"]),
        ("COPY ['a', 'b']", (), ["['a',", "'b']"]),
        ("COPY [NaN] y", (), ["[NaN]", "y"]),
        ("COPY at-9\u202fAM.png y", (), ["at-9\u202fAM.png", "y"]),
    ],
)
def test_flags_and_operands(text, flags, operands):
    assert (only(text).flags, only(text).operands) == (flags, operands)


@pytest.mark.parametrize(
    ("text", "documents"),
    [
        ("RUN <<END\n# kept\n\n a \\\nEND", [("END", "# kept\n\n a \\\n", True)]),
        ("RUN cat <<'END' >x\n$a\n END\nEND\n", [("END", "$a\n END\n", False)]),
        ("RUN <<-END\n\t\ta\n\t b\n\tEND", [("END", "a\n b\n", True)]),
        ("RUN <<END\r\na\r\nEND\r\n", [("END", "a\r\n", True)]),
        ('RUN x 3<<A <<"B C"\n1\nA\n2\nB C', [("A", "1\n", True), ("B C", "2\n", False)]),
        ("RUN cat << END\na\nEND", [("END", "a\n", True)]),
        ("ONBUILD COPY <<END /x\nEND", [("END", "", True)]),
        ('RUN echo "<<END" a<<END <<<END', []),
        ("RUN echo $(( 1 << 20 ))", []),
        ("RUN echo $(( ${sizes[0]} <<20 ))", []),
        ("RUN echo <<END it's", []),
        ('RUN ["cat", "<<END"]', []),
        ("CMD cat <<END", []),
    ],
)
def test_here_documents(text, documents):
    assert [(it.name, it.content, it.expands) for it in only(text).heredocs] == documents


def test_any_layout_gives_the_same_instructions_on_their_own_lines():
    dice = random.Random(1)
    for _ in range(300):
        escape, newline = dice.choice("\\`"), dice.choice(["\n", "\r\n"])
        text, expected = f"#escape={escape}{newline}", []
        for _ in range(4):
            text += dice.choice(["", newline, f" # remark {escape}{newline}"])
            command = "".join(dice.choices("abc$\"'é", k=12))
            expected.append((text.count("\n") + 1, "RUN", command))
            text += dice.choice(["RUN ", "\trun\t", " Run  "])
            for character in command:
                if dice.random() < 0.2:
                    text += escape + dice.choice(["", " \t"]) + newline + dice.choice(["", "#\n", " \n"])
                text += character
            text += newline
        assert [(it.line, it.keyword, it.text) for it in syntax.parse(text)] == expected


def test_stages_are_found_by_name_and_by_number():
    file = Dockerfile.parse("FROM a AS Make\nFROM b as test\nFROM c")
    make, test, last = file.stages
    assert (file.target(""), file.target("MAKE")) == (last, make)
    assert [file.origin(name, last) for name in ("make", "1", "debian:12")] == [make, test, None]
    assert file.named("test", before=1) is None
    with pytest.raises(NotFound, match=r"no stage tests \(make, test\)"):
        file.target("tests")
    with pytest.raises(InvalidArgument, match="the stage test must come before"):
        file.origin("test", make)
    with pytest.raises(InvalidArgument, match="there is no stage 3"):
        file.origin("3", last)
