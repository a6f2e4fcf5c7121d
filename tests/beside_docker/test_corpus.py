"""Each Dockerfile of the corpus gives the same files and configuration with BuildKit and with `aenv build`.

A file's first line may be `# flags:`, with more flags for both.
"""

import concurrent.futures
import hashlib
import shlex
import shutil
from pathlib import Path

import pytest

from tests.beside_docker import inputs, results
from tests.cli.terminal import run
from tests.framework.builds import new_name
from tests.framework.docker import prepared_engine
from tests.framework.internet import EXAMPLE

CORPUS = Path(__file__).parent / "corpus"


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    inputs.write_context(folder := tmp_path_factory.mktemp("context"))
    return folder


@pytest.fixture(scope="module")
def flags(registry, context, tmp_path_factory):
    inputs.push_bases(registry)
    with inputs.servers(context, tmp_path_factory.mktemp("served")) as commit:
        arguments = {
            "IMAGES": f"{registry.address}/corpus",
            "WEB": f"http://{EXAMPLE}:{inputs.WEB_PORT}",
            "GIT": f"git://{EXAMPLE}",
            "COMMIT": commit,
            "CHECKSUM": f"sha256:{hashlib.sha256((context / 'data').read_bytes()).hexdigest()}",
        }
        yield [f"--build-arg={name}={value}" for name, value in arguments.items()]


@pytest.fixture(scope="module")
def docker(registry, flags, tmp_path_factory):
    """Its steps run in the test run's network, so it needs no bridge or firewall rule."""
    folder = tmp_path_factory.mktemp("engine") / "docker"
    with prepared_engine(folder, insecure_registry=registry.address, bridge="none") as docker:
        yield docker
    shutil.rmtree(folder)


@pytest.fixture
def build_both(cluster, docker, context, flags, tmp_path):
    """Gives Docker's result or its complaint, and the same of aenv."""

    def with_docker(dockerfile, name, more):
        build = ["buildx", "build", "--network=host", f"--file={dockerfile}", *flags, *more, context]
        try:
            docker(*build, f"--tag={name}")
        except AssertionError as error:
            return str(error)[-1000:]
        docker(*build, f"--output=type=tar,dest={tmp_path / 'root.tar'}")
        return results.of_image(docker, name, tmp_path / "root.tar")

    def with_aenv(dockerfile, name, more):
        done = run("build", dockerfile, f"--context={context}", f"--name={name}", *flags, *more, seconds=None)
        if done.returncode:
            return done.stderr.decode()
        result = results.of_template(name)
        run("template", "delete", name)
        return result

    def build_both(dockerfile):
        first = dockerfile.read_text().partition("\n")[0]
        more = shlex.split(first.removeprefix("# flags:")) if first.startswith("# flags:") else []
        more = [flag.replace("CONTEXT", str(context)) for flag in more]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            dockers = pool.submit(with_docker, dockerfile, name := new_name(), more)
            ours = with_aenv(dockerfile, name, more)
            return dockers.result(), ours

    return build_both


@pytest.mark.parametrize("name", sorted(path.stem for path in CORPUS.glob("*.Dockerfile")))
def test_a_dockerfile_gives_what_it_gives_with_docker(build_both, name):
    dockers, ours = build_both(CORPUS / f"{name}.Dockerfile")

    assert isinstance(dockers, results.Result), dockers
    assert isinstance(ours, results.Result), ours
    paths = sorted(dockers.files.keys() | ours.files.keys())
    differences = [
        f"/{path}: Docker has {dockers.files.get(path)}, and aenv {ours.files.get(path)}"
        for path in paths
        if dockers.files.get(path) != ours.files.get(path)
    ]
    assert not differences, "\n".join(differences)
    assert ours.config == dockers.config
    assert "usr/bin/busybox" in paths


@pytest.mark.parametrize(
    ("instructions", "cause"),
    [
        ("RUN false | true; exit 3", "exit status 3"),
        ('RUN ["no-such-program"]', "no-such-program"),
        ("USER ghost\nRUN true", "ghost"),
        ("COPY missing /", "missing was not found"),
        ("COPY cache/junk /", "cache/junk was not found"),
        ("COPY src /etc/passwd/", "/etc/passwd"),
        ("COPY --from=nowhere.test/none data /", "nowhere.test/none"),
        ("RUN --mount=type=secret,id=absent,required true", "no secret absent"),
        (f"RUN --network=none wget -T 3 http://{EXAMPLE}", "exit status 1"),
        ("ARG WEB\nADD $WEB/missing /", "404"),
        (f"ARG WEB\nADD --checksum=sha256:{'0' * 64} $WEB/data /", "its checksum is sha256:"),
    ],
)
def test_what_fails_with_docker_fails_and_names_its_line(build_both, tmp_path, instructions, cause):
    text = f"ARG IMAGES\nFROM $IMAGES/plain:1\n{instructions}\n"
    (tmp_path / "Dockerfile").write_text(text)

    dockers, ours = build_both(tmp_path / "Dockerfile")

    assert isinstance(dockers, str)
    assert isinstance(ours, str)
    assert f"line {text.count(chr(10))} (" in ours.splitlines()[-1]
    assert cause in ours.splitlines()[-1]
