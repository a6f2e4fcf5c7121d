"""The socket's parsers and pure logic, on seeded random input."""

import contextlib
import io
import json
import random
import tarfile

import pytest

from aenv_cli.docker import building, lookup, models, settings, times
from aenv_cli.docker.context import USUAL_SIZE
from aenv_cli.docker.main_process import Piece
from aenv_cli.docker.output import LINE_BYTES, Lines
from aenv_cli.docker.ports import wanted
from aenv_core.errors import InvalidArgument, Unsupported
from tests.framework import layers

ODD = ["", "a", "-1", "0-3", "9" * 30, "1e9", "a:b", "a=1.2.3.4", "/", "é\0", "80/tcp", "SIGRTMIN+40", "10G"]


def anything(rng, depth=2):
    kinds = [lambda: rng.choice(ODD), lambda: rng.choice([None, True, 0, 1, -1, 1 << 40, 1 << 70, 0.5])]
    if depth:
        kinds.append(lambda: [anything(rng, depth - 1) for _ in range(rng.randrange(3))])
        kinds.append(lambda: {rng.choice([*ODD, "size", "HostPort", "Target"]): anything(rng, depth - 1)})
    return rng.choice(kinds)()


@pytest.mark.parametrize("seed", range(3))
def test_any_request_for_a_container_is_taken_or_refused_with_a_reason(seed):
    rng, taken = random.Random(seed), 0
    own, hosts = (
        [it.alias for it in kind.model_fields.values()] for kind in (models.Config, models.HostConfig)
    )
    for _ in range(3000):
        body = {"Cmd": ["true"], "HostConfig": {}}
        part, names = rng.choice([(body, own), (body["HostConfig"], hosts)])
        part[rng.choice(names)] = anything(rng, 3)
        try:
            given = models.NewContainer.parse(json.dumps(body).encode())
            settings.check(host := given.host_config)
            size, config = settings.size_of(host, USUAL_SIZE), settings.merged(given, models.Config())
            wanted(record := models.Record(id="a", created=1, image_id="b", config=config, host_config=host))
            settings.main_process(record, [], is_first=True)
        except (InvalidArgument, Unsupported):
            continue
        taken += 1
        assert size.cpu_count >= 1
        assert size.memory_mb << 20 >= host.memory
        assert (
            models.Record.parse(record.model_dump_json(exclude_defaults=True).encode()).config.env
            == config.env
        )
    assert 300 < taken < 2500


@pytest.mark.parametrize("seed", range(20))
def test_a_logs_lines_are_the_same_however_it_was_cut(seed):
    rng, lines, found = random.Random(seed), Lines(), []
    sizes = (0, 1, 50, LINE_BYTES - 1, LINE_BYTES, 40_000)
    texts = {name: b"\n".join(b"x" * rng.choice(sizes) for _ in range(6)) for name in ("stdout", "stderr")}
    left = dict(texts)
    while names := [name for name, text in left.items() if text]:
        name, size = rng.choice(names), rng.choice((1, 100, 30_000))
        found += lines.feed(Piece(name, left[name][:size], 0, 0))
        left[name] = left[name][size:]
    found += lines.rest()
    for name, text in texts.items():
        expected = [
            it[at : at + LINE_BYTES] for it in text.splitlines(True) for at in range(0, len(it), LINE_BYTES)
        ]
        assert [line.data for line in found if line.stream == name] == expected


@pytest.mark.parametrize(
    ("text", "number"), [("9", 9), ("term", 15), ("SIGUSR1", 10), ("SIGRTMIN+3", 37), ("SYS", 31)]
)
def test_signals_have_linuxs_numbers(text, number):
    assert settings.signal_number(text) == number


def test_a_time_keeps_its_nanoseconds():
    assert times.text(times.parse("1700000000.05")) == "2023-11-14T22:13:20.050000000Z"


def test_a_name_wins_over_the_start_of_an_id_which_must_be_unique():
    by_id, by_name = {"abc1": "first", "abd2": "second"}, {"abc": "third"}
    assert [lookup.find(it, by_id, by_name) for it in ("abc", "abd", "x", "")] == [
        "third",
        "second",
        None,
        None,
    ]
    with pytest.raises(InvalidArgument, match="multiple IDs"):
        lookup.find("ab", by_id, by_name)


def test_a_context_may_lack_its_padding_but_none_of_its_data():
    whole = layers.layer(layers.file("Dockerfile", b"FROM scratch"), layers.file("last", b"data"))
    end = whole.index(b"data") + 4
    with contextlib.ExitStack() as files:
        _, context = building._open_context(io.BytesIO(whole[:end]), "Dockerfile", files)
        context.seek(0)
        assert files.enter_context(tarfile.open(fileobj=context)).extractfile("last").read() == b"data"
        with pytest.raises(InvalidArgument, match="cut short"):
            building._open_context(io.BytesIO(whole[: end - 1]), "Dockerfile", files)
