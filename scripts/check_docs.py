"""Checks the Markdown files: relative links resolve, and only docs/promises.md names tests, which exist."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parent.parent
PROMISES = Path("docs/promises.md")

CODE_SPAN = re.compile(r"`[^`]*`")
# An inline link or image, or the definition of a reference.
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)")
HAS_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:", re.IGNORECASE)
TEST_FUNCTION = re.compile(r"\btest_\w+\b(?!\.py)")
TEST_FILE = re.compile(r"[\w/]*\btest_\w+\.py")


def pages(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        children[:] = sorted(name for name in children if name[0] != "." and name != "node_modules")
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".md"))


def prose(page: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that are outside fenced code."""
    fenced = False
    for number, line in enumerate(page.read_text(encoding="utf-8").splitlines(), 1):
        if line.lstrip().startswith("```"):
            fenced = not fenced
        elif not fenced:
            yield number, line


def anchors(page: Path) -> set[str]:
    """The anchors of a page's headings, as GitHub forms them."""
    counts: Counter[str] = Counter()
    for _, line in prose(page):
        if heading := re.match(r"#{1,6} +(.*)", line):
            title = re.sub(r"\]\([^)]*\)", "", heading[1]).strip()
            counts[re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{name}-{repeat}" if repeat else name for name in counts for repeat in range(counts[name])}


def link_problems(page: Path, line: str) -> Iterator[str]:
    for inline, defined in LINK.findall(CODE_SPAN.sub("", line)):
        if HAS_SCHEME.match(link := inline or defined):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            yield f"the link {link} leads to no file"
        elif anchor and target.suffix == ".md" and anchor not in anchors(target):
            yield f"the link {link} leads to no heading"


def problems(root: Path) -> Iterator[str]:
    tests = {
        name
        for path in root.glob("tests/**/test_*.py")
        for name in re.findall(r"^ *(?:async )?def (test_\w+)", path.read_text(encoding="utf-8"), re.M)
    }
    for page in pages(root):
        relative = page.relative_to(root)
        for number, line in prose(page):
            found = list(link_problems(page, line))
            named = TEST_FUNCTION.findall(line)
            if relative == PROMISES:
                missing = [name for name in named if name not in tests]
                missing += [path for path in TEST_FILE.findall(line) if not (root / path).is_file()]
                found += [f"there is no test {name}" for name in missing]
            else:
                found += [f"name the test {name} in {PROMISES}, not here" for name in named]
            yield from (f"{relative}:{number}: {problem}" for problem in found)


def main() -> None:
    if found := list(problems(ROOT)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
