"""The modes that `--chmod` takes: a number in octal, or changes such as u+x,go=rX."""

import re
import stat

_CLASSES = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def changed(mode: int, changes: str) -> int:
    """The permissions that a file with this `st_mode` gets."""
    if changes.isdecimal():
        return int(changes, 8)
    is_folder, mode = stat.S_ISDIR(mode), stat.S_IMODE(mode)
    for clause in changes.split(","):
        classes, *operations = re.split(r"(?=[-+=])", clause)
        mask = sum(_CLASSES[name] for name in ("a" if "a" in classes else set(classes or "a")))
        for operation in operations:
            operator, bits = operation[0], 0
            for letter in operation[1:]:
                if letter in _SHIFTS:
                    bits |= (mode >> _SHIFTS[letter] & 7) * 0o111
                elif letter != "X" or is_folder or mode & 0o111:
                    bits |= _BITS[letter.lower()]
            mode &= ~{"=": mask, "-": bits & mask, "+": 0}[operator]
            mode |= 0 if operator == "-" else bits & mask
    return mode
