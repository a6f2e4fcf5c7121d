import random
import re
from pathlib import Path

import pytest

from aenv_core import credentials
from aenv_core.config import load_settings, variables
from aenv_core.errors import InvalidArgument
from aenv_core.settings_types import Address

FILE = '# é\nlog_level = "debug"\n\n[gateway]\nlisten = "0.0.0.0:81"\n[node]\ncache_size = "10 GiB"\n'


def load(home, content=None, **environ):
    if content is not None:
        (home / "config.toml").write_bytes(content)
    return load_settings({"AENV_HOME": str(home), **environ})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_is_read_as_people_save_it(tmp_path, encoding, newline):
    settings = load(tmp_path, FILE.replace("\n", newline).encode(encoding))

    assert (settings.log_level, settings.gateway.listen) == ("debug", ("0.0.0.0", 81))
    assert settings.node.cache_size == 10 << 30


def test_a_variable_beats_the_file_unless_it_is_empty(tmp_path):
    settings = load(tmp_path, FILE.encode(), AENV_NODE_CACHE_SIZE=" 10GB\r", AENV_LOG_LEVEL="")

    assert (settings.node.cache_size, settings.log_level) == (10**10, "debug")


@pytest.mark.parametrize(
    ("content", "environ", "message"),
    [
        (b"[node]\nmax_sandbox = 3", {}, r"node.max_sandbox in .*config.toml is not a setting"),
        (b"[nodes]", {}, r"nodes in .* is not a setting"),
        (b"[node]\nmax_sandboxes = 0", {}, r"node.max_sandboxes in .* is wrong"),
        (b"node = 3", {"AENV_NODE_ID": "a"}, r"node in .* is wrong"),
        (b"[node", {}, r"cannot read the settings in .*config.toml"),
        (b"# caf\xe9", {}, r"cannot read the settings in .*config.toml: 'utf-8' codec can't decode"),
        (b"#" * (2 << 20), {}, r"larger than 1 MiB"),
        (None, {"AENV_NODE_POOL": "1"}, r"AENV_NODE_POOL is not a setting"),
        (None, {"AENV_GATEWAY_LISTEN": "8080"}, r"AENV_GATEWAY_LISTEN is wrong: expected host:port"),
        (None, {"AENV_CONFIG": "/no/such.toml"}, r"/no/such.toml: No such file"),
    ],
    ids=range(10),
)
def test_a_wrong_setting_is_named_with_its_place(tmp_path, content, environ, message):
    with pytest.raises(InvalidArgument, match=message):
        load(tmp_path, content, **environ)


def test_a_wrong_secret_is_not_repeated(tmp_path):
    with pytest.raises(InvalidArgument) as raised:
        load(tmp_path, AENV_API_KEY="hunter2")

    assert "hunter2" not in str(raised.value)


def test_an_address_parses_back_to_itself_or_is_refused():
    chance = random.Random(1)
    parsed = 0
    for _ in range(5000):
        text = "".join(
            chance.choices(["[", "]", ":", "::1", "80", "a.b", "70000", "/", " "], k=chance.randrange(6))
        )
        try:
            address = Address.parse(text)
        except ValueError:
            continue
        parsed += 1
        assert Address.parse(str(address)) == address
    assert parsed


def test_secrets_are_made_once_and_kept_private(tmp_path):
    settings = load(tmp_path / "home")

    assert (
        credentials.api_key(settings) == credentials.api_key(settings) != credentials.cluster_token(settings)
    )
    assert re.fullmatch("e2b_[0-9a-f]{48}", credentials.api_key(settings))
    assert {path.stat().st_mode & 0o777 for path in settings.home.iterdir()} == {0o600}


def test_the_manual_lists_every_setting_and_no_other():
    page = (Path(__file__).parents[2] / "docs/reference/configuration.md").read_text()

    listed = re.findall(r"^\| `([a-z0-9_.]+)` \|", page, re.MULTILINE)

    assert sorted(listed) == sorted(".".join(place) for place in variables().values())


@pytest.mark.parametrize("size", ["1,000 MB", "1,5 GiB", "1 000", "10 GiB 2", "-1", "10 apples"])
@pytest.mark.parametrize("name", ["NODE_CACHE_SIZE", "NODE_MEMORY_LIMIT", "IMAGES_DISK_SIZE"])
def test_a_size_is_understood_whole_or_refused(tmp_path, name, size):
    with pytest.raises(InvalidArgument, match=f"AENV_{name}"):
        load(tmp_path, b"", **{f"AENV_{name}": size})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("memory = 512", 'sandbox.memory .* 64 MiB to 4 TiB, such as "2 GiB", and not 512 bytes'),
        ('disk_size = "2 TiB"', "sandbox.disk_size .* 64 MiB to 1 TiB"),
        ("cpu_count = 0", "sandbox.cpu_count .* greater than or equal to 1"),
        ("cpu_count = 33", "sandbox.cpu_count .* less than or equal to 32"),
        ("cpu_count = 1.5", "sandbox.cpu_count .* integer"),
    ],
)
def test_a_default_size_that_no_sandbox_can_have_is_refused(tmp_path, line, cause):
    with pytest.raises(InvalidArgument, match=cause):
        load(tmp_path, f"[sandbox]\n{line}".encode())


def test_images_get_the_default_disk_unless_they_have_their_own(tmp_path):
    text = b'[sandbox]\ndisk_size = "20 GiB"'

    assert load(tmp_path, text).image_disk_mib == 20480
    assert load(tmp_path, text, AENV_IMAGES_DISK_SIZE="1 GiB").image_disk_mib == 1024


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_secret_is_read_without_its_bom_and_one_that_is_not_text_is_named(tmp_path, encoding):
    (tmp_path / "api-key").write_bytes("\ufeffe2b_00\r\n".encode(encoding))
    assert credentials.api_key(load(tmp_path)) == "e2b_00"

    (tmp_path / "api-key").write_bytes("\ufeffe2b_00é".encode(encoding)[:-1])
    with pytest.raises(InvalidArgument, match="api-key is not text"):
        credentials.api_key(load(tmp_path))
