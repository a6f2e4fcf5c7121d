"""The variables that are in force, and their limits."""

from collections.abc import Mapping

from aenv_core.dockerfile import words
from aenv_core.errors import InvalidArgument

MAX_VARIABLES = 1000
MAX_BYTES = 512 << 10
# Linux allows 128 KiB for a variable with its name.
MAX_VARIABLE_BYTES = 127 << 10


class Scope:
    """The variables of one stage, or of the lines before the first FROM."""

    def __init__(self, values: Mapping[str, str], escape: str, budget: words.Budget) -> None:
        self.values: dict[str, str] = {}
        self.escape = escape
        self.budget = budget
        self._sizes: dict[str, int] = {}
        self._total_size = 0
        for name, value in values.items():
            self.set(name, value)

    def set(self, name: str, value: str) -> None:
        size = len(f"{name}={value}".encode())
        if size > MAX_VARIABLE_BYTES:
            raise InvalidArgument(f"the variable {name[:60]} takes more than {MAX_VARIABLE_BYTES >> 10} KiB")
        self._total_size += size - self._sizes.get(name, 0)
        self.values[name], self._sizes[name] = value, size
        if len(self.values) > MAX_VARIABLES:
            raise InvalidArgument(f"there are more than {MAX_VARIABLES} variables")
        if self._total_size > MAX_BYTES:
            raise InvalidArgument(f"the variables take more than {MAX_BYTES >> 10} KiB")

    def expand(self, word: str) -> str:
        return words.expand(word, self.values, self.escape, self.budget)

    def expand_heredoc(self, text: str) -> str:
        """Whatever the file's escape character, a here-document's is the backslash."""
        return words.expand(text, self.values, "\\", self.budget, quotes=False)
