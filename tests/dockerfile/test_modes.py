"""`--chmod` against chmod(1)."""

import random
import stat
import subprocess

import pytest

from aenv_core.dockerfile import flags
from aenv_envd.building.dockerfile import modes


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        (stat.S_IFREG | 0o644, "4755", 0o4755),
        (stat.S_IFREG | 0o4644, "", 0o4644),
        (stat.S_IFREG | 0o644, "+x", 0o755),
        (stat.S_IFREG | 0o600, "u=rwX,go=rX", 0o644),
        (stat.S_IFDIR | 0o600, "u=rwX,go=rX", 0o755),
        (stat.S_IFREG | 0o640, "g=u,o+g-w", 0o664),
        (stat.S_IFDIR | 0o755, "g+s,+t", 0o3755),
        (stat.S_IFREG | 0o700, "u=rw,go=rX", 0o655),
        (stat.S_IFDIR | 0o1777, "a=rx", 0o1555),
        (stat.S_IFDIR | 0o777, "u+t", 0o1777),
        (stat.S_IFDIR | 0o777, "o+t", 0o777),
    ],
)
def test_modes(before, changes, after):
    assert modes.changed(before, flags.checked_mode(changes)) == after


def test_symbolic_modes_do_what_chmod_does(tmp_path):
    """BuildKit follows BSD's chmod, which differs from GNU's on set-id and sticky bits, and on X after a
    change to x. Those are left out."""
    dice = random.Random(1)

    def clause():
        classes = "".join(dice.choices("ugoa", k=dice.randint(0, 2)))
        bits = ["", "r", "w", "x", "rw", "rx", "rwx", "u", "g", "o"]
        return classes + "".join(dice.choice("+-=") + dice.choice(bits) for _ in range(dice.randint(1, 2)))

    paths = [tmp_path / str(number) for number in range(12)]
    for number, path in enumerate(paths):
        path.mkdir() if number % 3 == 0 else path.touch()
    for _ in range(200):
        changes = ",".join([dice.choice([clause(), clause(), "a+X", "go+rX"]), clause()])
        for path in paths:
            path.chmod(dice.randrange(0o1000) & dice.choice([0o777, 0o666]))
        expected = [modes.changed(path.stat().st_mode, flags.checked_mode(changes)) for path in paths]
        subprocess.run(["chmod", "--", changes, *paths], check=True, umask=0)
        assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == expected, changes
