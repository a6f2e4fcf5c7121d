import math
import random

import pytest

from aenv_nodelet.layers.merging import MERGE_ABOVE, run_to_merge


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


def test_a_large_old_layer_is_not_copied_for_the_sake_of_small_ones():
    assert run_to_merge([1 << 30] + [4096] * MERGE_ABOVE) == MERGE_ABOVE
