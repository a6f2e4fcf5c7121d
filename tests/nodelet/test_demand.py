import random

from aenv_nodelet.guests.cells import BURST_SECONDS, largest_burst
from aenv_nodelet.warm.pool import shares


def test_demand_is_the_largest_burst():
    assert [largest_burst(starts) for starts in ([], [5], [5, 9], [0, 5, 5.2, 5.9, 9])] == [0, 0, 1, 3]
    rng = random.Random(1)
    for _ in range(200):
        starts = sorted(rng.uniform(0, 10) for _ in range(rng.randint(2, 40)))
        assert largest_burst(starts) == max(sum(a <= b <= a + BURST_SECONDS for b in starts) for a in starts)


def test_places_are_shared_evenly_among_those_that_want_them():
    rng = random.Random(2)
    for _ in range(500):
        demands, size = [rng.randint(0, 9) for _ in range(rng.randint(0, 6))], rng.randint(0, 30)
        given = shares(demands, size)

        assert sum(given) == min(size, sum(demands))
        for got, wanted in zip(given, demands, strict=True):
            assert got == wanted or max(given) - 1 <= got < wanted
