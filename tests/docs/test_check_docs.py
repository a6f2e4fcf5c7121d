"""scripts/check_docs.py, which `make lint` runs."""

import pytest

from scripts.check_docs import problems

SOUND = {
    "README.md": "[a](docs/a.md#the-aenv-command-1) [b](https://example.com/#x) `[c](none)` [d](tests)\n",
    "docs/a.md": "# The `aenv` command\n## [The aenv command](../README.md)\n```sh\n# Note [e](none)\n```\n",
    "docs/promises.md": "- It works. `test_it_works`, `tests/test_it.py`\n",
    "tests/test_it.py": "async def test_it_works(): ...\n",
}


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    return list(problems(root))


def test_a_sound_manual_passes(tmp_path):
    assert check(tmp_path, SOUND) == []


@pytest.mark.parametrize(
    ("page", "line", "problem"),
    [
        ("README.md", "[x](a.md)", "the link a.md leads to no file"),
        ("README.md", "[x]: docs/b.md", "the link docs/b.md leads to no file"),
        ("README.md", "[`x`](#gone)", "the link #gone leads to no heading"),
        ("README.md", "[x](docs/a.md#note-e)", "the link docs/a.md#note-e leads to no heading"),
        ("README.md", "`test_it_works`", "name the test test_it_works in docs/promises.md, not here"),
        ("docs/promises.md", "`test_it`", "there is no test test_it"),
        ("docs/promises.md", "`tests/test_gone.py`", "there is no test tests/test_gone.py"),
    ],
)
def test_a_fault_is_named_with_its_page_and_line(tmp_path, page, line, problem):
    assert check(tmp_path, SOUND | {page: f"{SOUND[page]}{line}\n"}) == [f"{page}:2: {problem}"]
