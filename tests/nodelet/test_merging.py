import math
import random

import pytest

from aenv_nodelet.layers.merging import LEAST_GARBAGE, MERGE_ABOVE, run_of_garbage, run_to_merge


@pytest.mark.parametrize("seed", range(10))
def test_a_thousand_captures_keep_a_short_chain_and_copy_little(seed):
    chance = random.Random(seed)
    sizes, copied = [], 0
    for _ in range(1000):
        sizes.append(int(chance.lognormvariate(12, seed % 3)))
        if count := run_to_merge(sizes):
            copied += sum(sizes[-count:])
            sizes[-count:] = [sum(sizes[-count:])]
        assert len(sizes) <= MERGE_ABOVE

    assert copied < 2 * math.log2(1000) * sum(sizes)


@pytest.mark.parametrize("seed", range(10))
def test_garbage_never_outweighs_live_data_and_a_merge_drops_more_than_it_copies(seed):
    chance, usage = random.Random(seed), []
    for _ in range(300):
        usage = [
            (held, shown if chance.random() < 0.8 else chance.randint(0, shown)) for held, shown in usage
        ]
        usage.append((size := int(chance.lognormvariate(16, 2)), size))
        if count := run_of_garbage(usage):
            held, shown = map(sum, zip(*usage[-count:], strict=True))
            assert held - shown > shown
            usage[-count:] = [(shown, shown)]
        held, shown = map(sum, zip(*usage, strict=True))
        assert held - shown <= max(shown, LEAST_GARBAGE)


def test_a_large_old_layer_is_not_copied_for_the_sake_of_small_ones():
    assert run_to_merge([1 << 30] + [4096] * MERGE_ABOVE) == MERGE_ABOVE
