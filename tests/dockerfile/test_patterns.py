"""The patterns of `.dockerignore`, `--exclude` and sources, as the guest applies them."""

import fnmatch
import random
import re

import pytest

from aenv_core.dockerfile import patterns
from aenv_envd.building.dockerfile.sources import is_left_out


def is_excluded(path, *given):
    return is_left_out(path, list(patterns.rules(given)))


@pytest.mark.parametrize(
    ("given", "excluded", "kept"),
    [
        ("build", "build build/a/b", "builder src/build"),
        ("./build/", "build build/a", "src/build"),
        ("/build", "", "build"),
        ("*.log", "a.log .log a.log/b", "src/a.log a.logs"),
        ("*/t?p", "a/tmp a/top/b", "tmp a/b/tmp a/t/p"),
        ("**/*.pyc", "a.pyc a/b/c.pyc", "a.py"),
        ("**.pyc", "a.pyc a/b/c.pyc", "a.py"),
        ("a/**/b", "a/b a/x/y/b", "a/xb b"),
        ("a/**", "a/b a/b/c", "a ab"),
        ("a**b", "ab ax/b a/x/b", "axb"),
        ("[a-c_]x", "bx _x", "dx -x"),
        ("[^a-c]x", "dx ^x", "bx"),
        ("[!a]", "! a", "b"),
        (r"\[id\]\* a+(b).$", "[id]* a+(b).$", "i aa(b)x"),
        ("*.md !READ*.md README-old.md", "a.md README-old.md", "README.md"),
        ("* !src src/*.o", "a src/a.o", "src src/a.c"),
    ],
)
def test_the_last_matching_rule_decides(given, excluded, kept):
    paths = excluded.split() + kept.split()
    assert [path for path in paths if is_excluded(path, *given.split())] == excluded.split()


def test_a_name_matches_as_in_a_shell():
    dice = random.Random(1)
    for _ in range(1000):
        pattern = "".join(dice.choices(["a", "b", ".", "*", "**", "?", "[a-b]", "[^a]"], k=5))
        for name in ("".join(dice.choices("ab.\n", k=dice.randint(1, 7))) for _ in range(10)):
            expected = fnmatch.fnmatchcase(name, pattern.replace("^", "!"))
            assert bool(re.fullmatch(patterns.for_name(pattern), name)) == expected, (pattern, name)


def test_committing_to_first_matches_loses_no_path():
    backtracking = {"a": "a", "b": "b", "/": "/", "?": "[^/]", "[^a]": "[^a]", "*": "[^/]*", "**/": "(.*/)?"}
    dice = random.Random(1)
    for _ in range(1000):
        # A letter after each star keeps two of them from reading as one token.
        pieces = dice.choices([["a"], ["/"], ["?"], ["[^a]"], ["*", "a"], ["*", "[^a]"], ["**/"]], k=4)
        tokens = [token for piece in pieces for token in piece] + dice.choice([["b"], ["*"]])
        expression = patterns.for_tree("".join(tokens))
        plain = "".join(backtracking[token] for token in tokens) + "(/.*)?"
        for path in ("".join(dice.choices("aab/", k=dice.randint(1, 9))) for _ in range(30)):
            assert bool(re.fullmatch(expression, path)) == bool(re.fullmatch(plain, path)), (tokens, path)


@pytest.mark.parametrize("start", ["*a" * 100, "**/a*/" * 8, "**/" * 500, "*a**" * 4, "*[^b]" * 4])
def test_a_pattern_with_many_wildcards_ends(start):
    path = "/".join(["a" * 255] * 15)
    assert not is_excluded(path, start + "b")
    assert is_excluded(path, start + "a*")
