"""The modes that `--chmod` takes: a number in octal, or changes such as u+x,go=rX.

As in BuildKit and BSD's chmod, X goes by the mode before all changes, and only t changes the sticky bit.
"""

import re
import stat

_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o0007}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": stat.S_ISVTX}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def changed(mode: int, changes: str) -> int:
    """The permissions that a file with this `st_mode` gets."""
    if changes.isdecimal():
        return int(changes, 8)
    was_executable, mode = stat.S_ISDIR(mode) or mode & 0o111, stat.S_IMODE(mode)
    for clause in changes.split(","):
        named, *operations = re.split(r"(?=[-+=])", clause)
        classes = set(named.replace("a", "ugo") or "ugo")
        for operator, *letters in map(list, operations):
            mask = sum(_CLASSES[name] for name in classes)
            if "t" in letters and classes != {"o"}:
                mask |= stat.S_ISVTX
            bits = 0
            for letter in letters:
                if letter in _SHIFTS:
                    bits |= (mode >> _SHIFTS[letter] & 7) * 0o111
                elif letter != "X" or was_executable or operator == "-":
                    bits |= _BITS[letter.lower()]
            mode &= ~{"=": mask, "-": bits & mask, "+": 0}[operator]
            mode |= 0 if operator == "-" else bits & mask
    return mode
