"""What each instruction means."""

import re

import pytest

from aenv_core.dockerfile.actions import CONTEXT, Download, MakeFolder, Mount
from aenv_core.dockerfile.arguments import Arguments
from aenv_core.dockerfile.stages import Dockerfile
from aenv_core.guest import DEFAULT_PATH
from aenv_core.v1.build_pb2 import Healthcheck
from aenv_core.v1.store_pb2 import Recipe
from tests.dockerfile.reading import evaluate, last_action


def without_path(variables):
    assert variables["PATH"] == DEFAULT_PATH
    return {name: value for name, value in variables.items() if name != "PATH"}


@pytest.mark.parametrize(
    ("text", "given", "variables"),
    [
        ('FROM i\nENV a=1 b="2 3" c=4\\ 5 d=', {}, {"a": "1", "b": "2 3", "c": "4 5", "d": ""}),
        ("FROM i\nENV a  one  two=2", {}, {"a": "one  two=2"}),
        ("FROM i\nENV a=1\nENV a=2 b=$a", {}, {"a": "2", "b": "1"}),
        ("FROM i\nARG a=1 b=$a c", {}, {"a": "1", "b": "1"}),
        ("FROM i\nARG a=${unset?}", {"a": "$2", "undeclared": "3"}, {"a": "$2"}),
        ("FROM i\nARG a\nENV a=1", {"a": "2"}, {"a": "1"}),
        ("FROM i\nENV a=1\nARG a", {}, {"a": "1"}),
        ("ARG a=1 b=2\nFROM i\nARG a", {}, {"a": "1"}),
        ("FROM i AS below\nARG a=1\nFROM below", {}, {"a": "1"}),
        ("FROM i\nARG a=1\nFROM i", {}, {}),
        ("ARG image=other\nFROM i AS below\nENV a=1\nFROM $image", {"image": "below"}, {"a": "1"}),
        ("FROM i AS x\nARG TARGETARCH TARGETSTAGE", {}, {"TARGETARCH": "amd64", "TARGETSTAGE": "x"}),
        ("FROM --platform=$BUILDPLATFORM i\nARG a=$TARGETOS", {}, {"a": ""}),
        ("FROM i\nARG BUILDKIT_SBOM_SCAN_STAGE=true", {}, {}),
    ],
)
def test_the_variables_of_a_command(text, given, variables):
    assert without_path(evaluate(f"{text}\nRUN env", **given).actions[-1].env) == variables


def test_arguments_stay_out_of_the_template():
    assert without_path(evaluate("FROM i\nARG a=1\nENV b=$a").recipe.env) == {"b": "1"}


def test_proxies_need_no_declaration():
    file = Dockerfile.parse("FROM i")
    arguments = Arguments(file, file.target(""), {"no_proxy": "here", "other": "1"}, "amd64")
    assert arguments.proxies == {"no_proxy": "here", "NO_PROXY": "here"}


def test_a_stage_starts_with_its_images_user_and_folder():
    base = Recipe(user="app", workdir="/app", env={"PATH": "/opt"})
    text = "FROM i\nRUN id\nWORKDIR a/../b\nUSER $PATH\nWORKDIR //c/"
    run, first, second = evaluate(text, base).actions
    assert (run.user, run.workdir, run.env) == ("app", "/app", {"PATH": "/opt"})
    assert (first, second) == (MakeFolder("/app/b", "app"), MakeFolder("/c", "/opt"))


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ('LABEL "a b"=1 c=$PATH\nLABEL c 2', "labels", {"a b": "1", "c": "2"}),
        ("CMD echo $a", "cmd", ["/bin/sh", "-c", "echo $a"]),
        ('SHELL ["bash", "-ec"]\nENTRYPOINT go', "entrypoint", ["bash", "-ec", "go"]),
        ("CMD []", "cmd", []),
        ("USER a", "cmd", ["inherited"]),
        ('ENTRYPOINT ["go"]', "cmd", []),
        ('CMD ["own"]\nENTRYPOINT ["go"]', "cmd", ["own"]),
        ("ARG p='1 2-3/UDP'\nEXPOSE $p 80:4", "exposed_ports", ["1/tcp", "2/udp", "3/udp", "4/tcp"]),
        ('VOLUME /b /a\nVOLUME [" /c d "]', "volumes", ["/a", "/b", "/c d"]),
        ("STOPSIGNAL SIGRTMIN+3", "stop_signal", "SIGRTMIN+3"),
        ("MAINTAINER The $team", "author", "The $team"),
        ("ONBUILD RUN <<A\n$a\nA", "on_build", ["RUN <<A\n$a\nA"]),
        ("HEALTHCHECK none", "healthcheck", Healthcheck(test=["NONE"])),
        ("HEALTHCHECK CMD --help me", "healthcheck", Healthcheck(test=["CMD-SHELL", "--help me"])),
        (
            'HEALTHCHECK --interval=1m1.5s --timeout=2000000000ns --start-period=0 --retries=3 CMD ["up"]',
            "healthcheck",
            Healthcheck(test=["CMD", "up"], interval_ns=61_500_000_000, timeout_ns=2 * 10**9, retries=3),
        ),
    ],
)
def test_configuration(text, field, value):
    base = Recipe(config={"cmd": ["inherited"]})
    assert getattr(evaluate(f"FROM i\n{text}", base).recipe.config, field) == value


def test_triggers_run_first_and_only_in_the_next_stage():
    result = evaluate("FROM i AS a\nONBUILD RUN one\nFROM a AS b\nRUN two\nFROM b\nRUN three")
    assert [action.argv[-1] for action in result.actions] == ["one", "two", "three"]
    assert not result.recipe.config.on_build


@pytest.mark.parametrize(
    ("text", "argv", "script"),
    [
        ('RUN echo "a\\tb" $PATH', ["/bin/sh", "-c", 'echo "a\\tb" $PATH'], ""),
        ('RUN ["echo", "$PATH"]', ["echo", "$PATH"], ""),
        ("RUN [ -e x ]", ["/bin/sh", "-c", "[ -e x ]"], ""),
        ("RUN", ["/bin/sh", "-c", ""], ""),
        ('SHELL ["python3", "-c"]\nRUN <<-A\n\tprint()\nA', ["python3", "-c", "print()\n"], ""),
        ("RUN <<A\n#!/bin/awk -f\n$1\nA", [], "#!/bin/awk -f\n$1\n"),
        ("RUN cat <<-A <<B\n\t1\n\tA\n2\nB", ["/bin/sh", "-c", "cat <<-A <<B\n\t1\nA\n2\nB"], ""),
    ],
)
def test_commands(text, argv, script):
    run = last_action(text)
    assert (run.argv, run.script) == (argv, script)


def test_a_command_can_go_without_the_network():
    assert [last_action(f"RUN --network={name} x").offline for name in ("none", "default")] == [True, False]


@pytest.mark.parametrize(
    ("options", "mount"),
    [
        ("type=bind", Mount("bind", "/work", origin=CONTEXT)),
        ("src=../a,dst=b,rw,id=unused", Mount("bind", "/work/b", source="/a", origin=CONTEXT)),
        ("from=make,'\"target=/a,b\"'", Mount("bind", "/a,b", origin="make")),
        ("type=$kind,target=/c/,sharing=locked", Mount("cache", "/c", id="/c")),
        (
            "type=cache,target=/c,id=go,mode=0700,uid=1,gid=2",
            Mount("cache", "/c", "go", mode=0o700, uid=1, gid=2),
        ),
        ("Type=TMPFS,target=/t,size=1g", Mount("tmpfs", "/t", mode=0o1777)),
        ("type=secret,id=a/key,ro", Mount("secret", "/run/secrets/key", "a/key", mode=0o400)),
        ("type=secret,target=key,required", Mount("secret", "/work/key", "key", mode=0o400, required=True)),
        ("type=secret,id=key,env=KEY", Mount("secret", "", "key", variable="KEY", mode=0o400)),
        ("type=ssh", None),
    ],
)
def test_mounts(options, mount):
    assert last_action(f"ARG kind=cache\nRUN --mount={options} x").mounts == ([mount] if mount else [])


@pytest.mark.parametrize(
    ("given", "destination"),
    [(".", "/work/"), ("b", "/work/b"), ("b/", "/work/b/"), ("/b/.", "/b/"), ("../..", "/"), ("/", "/")],
)
def test_destinations(given, destination):
    assert last_action(f"COPY a {given}").destination == destination


def test_a_copy_has_its_flags():
    copy = last_action("ARG id=7\nUSER app\nCOPY --from=make --chown=$id:$id --chmod=${id}55 --link ../a /b")
    assert (copy.origin, copy.owner, copy.mode, copy.user) == ("make", "7:7", "755", "app")
    assert [source.path for source in copy.sources] == ["/a"]


def test_a_source_is_fixed_up_to_its_first_wildcard():
    (source,) = last_action("COPY src/lib/*.d/conf /b/").sources
    folder, name = source.wildcards
    assert source.path == "/src/lib"
    assert [bool(re.fullmatch(folder, it)) for it in ("a.d", "a.dd")] == [True, False]
    assert [bool(re.fullmatch(name, it)) for it in ("conf", "conf2")] == [True, False]


def test_parents_are_kept_from_the_dot_on():
    (source,) = last_action("COPY --parents a/./b/c /d/").sources
    assert (source.path, source.required) == ("/a", "/a/b/c")
    assert [bool(re.fullmatch(source.only, it)) for it in ("b/c", "b/c/d", "b/d")] == [True, True, False]


def test_add_unpacks_only_local_archives_unless_told():
    def unpacks(start):
        return [it.unpack for it in evaluate(f"FROM i\n{start} a.tar https://host.test/b.tar /c/").actions]

    assert unpacks("ADD") == [True, False]
    assert unpacks("ADD --unpack") == [True, True]
    assert unpacks("ADD --unpack=false") == [False, False]
    assert not last_action("COPY a.tar /c/").unpack
    assert isinstance(last_action("ADD https://host.test/b.tar /c/").origin, Download)


def test_only_unquoted_here_documents_expand():
    copy = last_action("ARG a=1\nCOPY <<one <<'two' /c/\n'$a' \\$a\none\n'$a' \\$a\ntwo")
    assert (copy.origin, copy.documents) == (None, {"one": "'1' $a\n", "two": "'$a' \\$a\n"})
