"""Starts a Jupyter kernel whose random generators the server can have seeded afresh.

Each sandbox starts as a copy of the template's memory, with the generators that were seeded there. A seed
that the template's author chose, in a start-up file or a cell, has to stay.
"""

import functools
import random
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any

_originals: dict[str, Callable[..., None]] = {"seed": random.seed, "setstate": random.setstate}
_is_chosen = False


def _noting(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def choose(*arguments: Any, **options: Any) -> None:
        global _is_chosen
        original(*arguments, **options)
        _is_chosen = any(value is not None for value in (*arguments, *options.values()))

    return choose


def reseed() -> None:
    vars(random).update(_originals)
    if not _is_chosen:
        random.seed()
    # Unless it is loaded, NumPy seeds itself later. `numpy.random.seed` leaves it with no seed sequence.
    if (numpy := sys.modules.get("numpy.random")) and numpy.get_bit_generator().seed_seq is not None:
        numpy.seed()


if __name__ == "__main__":
    vars(random).update({name: _noting(original) for name, original in _originals.items()})
    # IPython is about to take the name `__main__`.
    sys.modules["_seeds"] = types.SimpleNamespace(reseed=reseed)  # type: ignore[assignment]
    # Cells must not import the files beside this one.
    del sys.path[0]
    runpy.run_module("ipykernel_launcher", run_name="__main__")
