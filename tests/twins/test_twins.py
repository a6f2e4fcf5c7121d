"""The same workload twice, once undisturbed and once under the platform's acts, must leave the same.

`make test-twins` runs each many times. AENV_TEST_SEED repeats a run's choice of acts, though not its timing.
"""

import os
import random

import pytest

from tests.framework.waiting import SCALE
from tests.twins import twin

ROUNDS = int(os.environ.get("AENV_TEST_TWIN_ROUNDS", "1"))
SEED = int(os.environ.get("AENV_TEST_SEED", "1"))
# What each must end with, so that two runs cannot agree on having failed.
ENDINGS = {
    "build": ("3\n", "1 failed, 5 passed\nexit status 1\n"),
    "database": ("0\n", "0|1000\n1|120\n2|120\n3|120\n"),
    "events": ("0\n", f"True\n{list(range(15))}\n"),
    "terminal": ("0\n", "waiting\n1\n"),
    "waits": ("0\n", "32-bit read_random 8388608\n32-bit getrandom 8388608\n"),
}


@pytest.mark.timeout(300 * SCALE * ROUNDS)
@pytest.mark.parametrize(
    "workload",
    [pytest.param(name, marks=[pytest.mark.smoke] * (name == "waits")) for name in twin.WORKLOADS],
)
def test_a_workload_leaves_the_same_under_the_platforms_acts(hibernating_cluster, workload):
    expected = twin.undisturbed(hibernating_cluster, workload)
    status, last_words = ENDINGS[workload]
    assert (expected["status"], expected["output"][-len(last_words) :]) == (status, last_words), expected
    assert "early" not in expected["output"]

    for seed in range(SEED, SEED + ROUNDS):
        run = twin.Disturbed(hibernating_cluster, workload, random.Random(f"{workload} {seed}"))
        results = run.results()
        print(f"{workload}, seed {seed}: {dict(+run.acts)}")
        for found in results:
            for part, value in expected.items():
                assert found[part] == value, f"its {part} differs with seed {seed}"
        assert run.acts["hibernate"]
