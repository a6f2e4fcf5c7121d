"""Quotes, escapes and variables."""

import random
import subprocess

import pytest

from aenv_core.dockerfile import words

VARIABLES = {"file": "app.tar.gz", "empty": "", "spaced": "a  b", "quoted": "'$file'", "stars": "a*b*"}


def expand(word, variables=VARIABLES, escape="\\", **options):
    return words.expand(word, variables, escape, words.Budget(), **options)


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("$file/${file}s/$files", "app.tar.gz/app.tar.gzs/"),
        ("$spaced $quoted", "a  b '$file'"),
        ("'$file' \"$file\" \\$file", "$file app.tar.gz $file"),
        (r"""a\tb "a\tb" 'a\tb'""", r"atb a\tb a\tb"),
        (r""" "\"\\\$'" """, " \"\\$' "),
        ("5$ $(date) $1x $$", "5$ $(date) x "),
        ("${empty:-a} ${empty-b} ${unset-c} ${file:-d}", "a  c app.tar.gz"),
        ("${empty:+a} ${empty+b} ${unset+c} ${file:+d}", " b  d"),
        ("${empty?} ${file:?}", " app.tar.gz"),
        ('${unset:-${empty:-"}$file"}}', "}app.tar.gz"),
        ("${file#*.} ${file##*.} ${file%.*} ${file%%.*}", "tar.gz gz app.tar app"),
        ("${file#x} ${file%?z} ${file#[a]}", "app.tar.gz app.tar. app.tar.gz"),
        ("${file/./-} ${file//./-} ${file/p*r/}", "app-tar.gz app-tar-gz a.gz"),
        ("${file//*/x} ${empty//*/x}", "x x"),
        (r"${stars%\*} ${stars//\*/.}", "a*b a.b."),
    ],
)
def test_a_word_expands(word, value):
    assert expand(word) == value


def test_a_backtick_can_be_the_escape_character():
    assert expand("c:\\`$file\\$file", escape="`") == "c:\\$file\\app.tar.gz"


def test_quotes_are_text_in_a_here_document():
    assert expand("it's \"$file\" '$file' \\$file", quotes=False) == "it's \"app.tar.gz\" 'app.tar.gz' $file"


def test_patterns_trim_and_replace_as_in_bash():
    dice = random.Random(1)
    cases = []
    for _ in range(2000):
        value = "".join(dice.choices("ab.", k=dice.randint(1, 9)))
        pattern = "".join(dice.choices("ab.**?", k=dice.randint(1, 5)))
        operator = dice.choice(["#", "##", "%", "%%", "/", "//"])
        cases.append((value, f"${{v{operator}{pattern}{'/X' if '/' in operator else ''}}}"))
    script = "".join(f'v={value}; echo "{word}"\n' for value, word in cases)
    printed = subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout
    for (value, word), expected in zip(cases, printed.splitlines(), strict=True):
        assert expand(word, {"v": value}) == expected, (value, word)


def test_a_pattern_with_many_stars_ends():
    assert expand("${v##" + "*a" * 50 + "*b}", {"v": "a" * 1000}) == "a" * 1000
