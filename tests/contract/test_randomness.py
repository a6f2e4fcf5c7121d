"""Sandboxes that start from one saved memory get different randomness from their kernels."""

import pytest

from tests.framework.sandboxes import create, fork, sh

pytestmark = pytest.mark.core

# It has drawn before the capture, so whatever its C library keeps for that is copied too.
DRAWS = """
import os
os.urandom(16)
open("ready", "w").close()
open("go").read()
with open("drawn", "w") as drawn:
    print(os.urandom(16).hex(), file=drawn)
"""
FIRST_READS = "od -An -tx8 -N8 /dev/urandom; cat /proc/sys/kernel/random/uuid"


def test_new_sandboxes_and_running_programs_in_forks_draw_different_bytes(cluster):
    first, second = create(), create()
    drawn = sh(first, FIRST_READS).split() + sh(second, FIRST_READS).split()

    first.files.write("draws.py", DRAWS)
    sh(first, "mkfifo go ready drawn; python3 draws.py >/dev/null 2>&1 & cat ready")
    drawn += [sh(each, ": > go; cat drawn") for each in (*fork(first, 2), first)]
    assert len(set(drawn)) == 7, drawn
