"""What one check of `aenv doctor` says."""

import re
from dataclasses import dataclass
from typing import Literal

# With a `warning` sandboxes run but lack something; with a `problem` none runs.
Status = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    # Empty if all is well, or if the detail already names the cure.
    cure: str = ""


def kernel_version(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:2]))
