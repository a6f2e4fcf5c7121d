"""A wrong Dockerfile gets an error with its line and cause, and none can keep a service busy."""

import random
import re

import pytest

from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.errors import AenvError, InvalidArgument, Unsupported
from aenv_core.v1.store_pb2 import Recipe
from tests.dockerfile.reading import evaluate


@pytest.mark.parametrize(
    ("instruction", "cause"),
    [
        ("COPPY a b", "there is no instruction 'COPPY'"),
        ("FROM a AS 1st", "expected FROM image"),
        ("WORKDIR", "WORKDIR needs an argument"),
        ("COPY a", "needs a source and a destination"),
        ("COPY --form=a b c", "COPY has no flag --form"),
        ("COPY --chown a b c", "--chown needs a value"),
        ("COPY --link --link a b", "--link comes twice"),
        ("COPY --link=maybe a b", "expected true or false"),
        ("COPY --from=$stage a b", "--from takes no variable"),
        ("RUN --mount=from=$stage a", "from takes no variable"),
        ("RUN --mount=type=nfs a", "no mount of type nfs"),
        ("RUN --mount=type=bind,uid=1 a", "type bind has no option uid"),
        ("RUN --mount=type=cache,target a", "'target': expected name=value"),
        ("RUN <<END\necho", "no line 'END' ends its here-document"),
        ("RUN []", "RUN needs a program"),
        ("RUN a\0", "it holds a NUL"),
        ('CMD ["a", 1]', "only strings"),
        ('CMD ["\\u0000"]', "holds a NUL"),
        ("SHELL bash -c", "SHELL takes a JSON array"),
        ("ENV a", "'a' needs a value"),
        ("ENV a=1 b", "expected name=value, and not 'b'"),
        ("ARG =1", "an argument needs a name"),
        ("HEALTHCHECK curl", "expected HEALTHCHECK CMD"),
        ("HEALTHCHECK --interval=30 CMD a", "--interval is '30': expected a time"),
        ("HEALTHCHECK --retries=-1 CMD a", "--retries is '-1'"),
        ("ONBUILD ONBUILD RUN a", "ONBUILD cannot follow ONBUILD"),
        ("ONBUILD FROM a", "FROM cannot follow ONBUILD"),
    ],
)
def test_mistakes_that_show_before_the_build(instruction, cause):
    with pytest.raises(InvalidArgument, match=f"^line 4: .*{re.escape(cause)}"):
        Dockerfile.parse(f"FROM \\\n image\n\n{instruction}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# only a remark", "it has no FROM"),
        ("ARG a\nRUN b", "line 2: RUN comes before the first FROM"),
        ("#escape=/\nFROM a", "line 1: the escape character must be"),
        ("#escape=`\n#escape=`\nFROM a", "line 2: the directive escape comes twice"),
        (
            "ARG a=${b:?missing}\nFROM a",
            "line 1: cannot expand '${b:?missing}': the variable b is not set: missing",
        ),
        ("FROM $a", "line 1: the image's name expands to nothing"),
        ("FROM a\nENV a='b", "line 2: cannot expand \"'b\": a closing ' is missing"),
        ("FROM a\nENV a=${b:0:1}", "line 2: cannot expand '${b:0:1}': expected ${NAME}"),
        ("FROM a\nEXPOSE 9-8", "line 2: '9-8' is no port"),
        ("FROM a\nSTOPSIGNAL SIGNAP", "line 2: 'SIGNAP' is no signal"),
        ("FROM a\nVOLUME $a", "line 2: a volume's path is empty"),
        ("FROM a\nCOPY --chmod=888 a b", "line 2: --chmod is '888'"),
        ("FROM a\nCOPY a[ b", "line 2: the pattern 'a[' has a lone ["),
        ("FROM a\nCOPY [z-a] b", "line 2: the range z-a of a pattern runs backwards"),
        ("FROM a\nCOPY a <<B\nB", "line 2: a here-document cannot be the destination"),
        ("FROM a\nCOPY https://host.test/a b", "line 2: COPY takes no URL"),
        ("FROM a\nADD --checksum=sha256:0 a b", "line 2: --checksum takes one source"),
        ("FROM a\nRUN --mount=target=/ a", "line 2: a mount needs a target, which cannot be /"),
        ("FROM a\nRUN --mount=type=secret a", "line 2: a secret needs an id or a target"),
    ],
)
def test_other_mistakes(text, message):
    with pytest.raises(InvalidArgument, match=f"^{re.escape(message)}"):
        evaluate(text)


def test_a_wrong_trigger_is_blamed_on_the_base():
    with pytest.raises(InvalidArgument, match=r"^line 2: its base has ONBUILD 'COPY a': COPY needs a source"):
        evaluate("\nFROM a", Recipe(config={"on_build": ["COPY a"]}))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("\nFROM --platform=linux/arm64 a", "--platform is linux/arm64"),
        ("#check=skip=all\n#syntax=other/frontend\nFROM a", "other/frontend"),
        ("FROM a\nRUN --device=gpu a", "RUN --device"),
        ("FROM a\nRUN --network=host a", "RUN --network=host"),
        ("FROM a\nRUN --security=insecure a", "RUN --security=insecure"),
        ("FROM a\nRUN --mount=type=ssh,required a", "type=ssh,required"),
    ],
)
def test_what_has_no_meaning_here_is_refused_by_name(text, name):
    with pytest.raises(Unsupported, match=f"^line 2: .*{re.escape(name)}"):
        evaluate(text)


LARGE = "ENV a=" + "a" * 100_000 + "\n"
TOO_MUCH = {
    "file": ("#" * (1 << 20), "over 1 MiB"),
    "instructions": ("USER a\n" * 1000, "line 1001: there are more than 1000 instructions"),
    "stages": ("FROM a\n" * 200, "line 201: there are more than 200 stages"),
    "flags": ("COPY " + "--exclude=a " * 257 + "a b", "more than 256 flags"),
    "sources": ("COPY " + "a " * 1002, "more than 1000 sources"),
    "path": ("WORKDIR abcdefgh\n" * 500, "longer than 4096 characters"),
    "variable": ("ENV a=a\n" + "ENV a=$a$a\n" * 100, "the variable a takes more than 127 KiB"),
    "variables": ("ARG " + " ".join(f"a{n}=" for n in range(1000)), "more than 1000 variables"),
    "environment": (LARGE + "ENV b=$a c=$a d=$a e=$a f=$a", "the variables take more than 512 KiB"),
    "configuration": (LARGE + "LABEL b=$a$a$a$a$a$a", "the configuration takes more than 512 KiB"),
    "nesting": ("USER " + "${a:-" * 100_000, "nests more than 16"),
    "expansion": (LARGE + "ARG " + "b=$a " * 100_000, "more than 8 MiB"),
    "search": (LARGE + "USER ${a//*b/}", "more than 8 MiB"),
    "replacement": (LARGE + "USER ${a//a/$a}", "more than 8 MiB"),
    "ports": ("EXPOSE " + "1-65535 " * 100_000, "more than 8 MiB"),
    "wildcards": ("COPY --exclude=" + "a**" * 6 + " a b", "more than 4 of **"),
}


@pytest.mark.parametrize("what", TOO_MUCH)
def test_limits(what):
    text, cause = TOO_MUCH[what]
    with pytest.raises(InvalidArgument, match=re.escape(cause)) as caught:
        evaluate(f"FROM a\n{text}")
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("unit", ["[", '"\\"', "<< a ", " "])
def test_a_long_command_is_read_in_linear_time(unit):
    """In quadratic time, each would outlast the limit on a test."""
    command = unit * ((1 << 20) // len(unit) - 20) + "end"
    assert evaluate(f"FROM a\nRUN {command}").actions[0].argv[-1] == command.strip()


def test_random_text_is_evaluated_or_refused_with_its_line():
    keywords = [
        "RUN",
        "COPY",
        "ADD",
        "ENV",
        "ARG",
        "LABEL",
        "CMD",
        "WORKDIR",
        "EXPOSE",
        "HEALTHCHECK",
        "ONBUILD",
    ]
    flags = ["", "", "", "--mount=", "--exclude=", "--parents ", "--chmod=", "--interval=", "COPY "]
    pieces = [*"a1é=,./*?[]^!-\\\"'$}#%\t\r\u2028", " ", " a ", "a=b", "${a", "<<A", "\nA\n", '["a"]', "**"]
    dice, evaluated, messages = random.Random(1), 0, []
    for _ in range(5000):
        rest = "".join(dice.choices(pieces, k=dice.randint(0, 5))) + dice.choice(["", " a", " a b"])
        try:
            evaluate(f"FROM a\n{dice.choice(keywords)} {dice.choice(flags)}{rest}")
            evaluated += 1
        except AenvError as error:
            messages.append(str(error))
    assert [message for message in messages if not re.match(r"line \d+: ", message)] == []
    assert evaluated > 500
