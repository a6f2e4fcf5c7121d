from benchmarks import criu_floor


async def test_the_benchmarks_baseline_still_fits_the_runtime_that_it_reaches_into(tmp_path):
    medians = await criu_floor.measure(tmp_path, rounds=1)

    assert medians.keys() == {"restore", "dump", "dump and stop", "fork of 16"}
