"""Busy guests on a full node: properties of the decisions, and the books that are kept of their delays."""

import asyncio
import random
from unittest.mock import Mock

import pytest

from aenv_core.v1.sandbox_pb2 import Notice
from aenv_nodelet.guests import delays
from aenv_nodelet.guests.room import Claim, Purpose
from aenv_nodelet.guests.throttler import DISK, MEMORY
from aenv_nodelet.pressure import forecast
from aenv_nodelet.pressure.decide import Load, Waiting
from aenv_nodelet.pressure.measurement import Measurement, Supply
from aenv_nodelet.pressure.turns import SATED, SINKING, STALLED, TURN, Favour, Reservation, Runner, take_turns
from aenv_nodelet.sandboxes.delays import HARMFUL_SECONDS, DelayAccount


def node_with(runners, disk_free=50_000):
    held = sum(it.held_mib for it in runners)
    return Measurement([Supply(max(2000 - held, 0), 2500)], [], Supply(disk_free, 100_000), held)


def situations(seed):
    chance = random.Random(seed)
    for _ in range(4000):
        runners = []
        for number in range(chance.randint(1, 8)):
            turn, resource = chance.uniform(0, 60), chance.choice(["", "", MEMORY, DISK])
            sizes = 1024, chance.randint(10, 700), chance.randint(0, 3000)
            waited = chance.uniform(0, turn) * bool(resource)
            runners.append(Runner(str(number), *sizes, turn, chance.random() < 0.6, resource, waited))
        ages = sorted((chance.uniform(0, 40) for _ in range(chance.randint(0, 2))), reverse=True)
        load = Load([Waiting(Claim(Purpose.WAKE, 300), age, age) for age in ages])
        node = node_with(runners, chance.choice([500, 2000, 50_000]))
        favours = dict.fromkeys((MEMORY, DISK), Favour("0", chance.uniform(0, 30)))
        yield node, {it.id: it for it in runners}, take_turns(node, load, runners, favours, 1)


def test_memory_is_kept_for_a_released_guest_however_slowly_it_grows_and_no_longer():
    def left_mib(steps):
        """What is kept after each of these steps of growth, which come at the least pace that counts."""
        reservation, left = Reservation(100, 200, 0, 0), []
        for count, mib in enumerate(steps, 1):
            if not (reservation := reservation.follow(reservation.held_mib + mib, count * SATED, 1)):
                break
            left.append(reservation.left_mib)
        return left

    assert left_mib([30] * 9) == [70, 40, 10]
    assert left_mib([30, 0, 30, 0, 0, 30]) == [70, 70, 40, 40]
    assert len(left_mib([1] * 99)) == TURN / SATED


def test_only_guests_that_allow_it_are_preempted_and_none_that_runs_before_it_has_had_a_turn():
    count = 0
    for _, runners, turns in situations(1):
        assert len(set(turns.preempt) - turns.release.keys()) == len(turns.preempt)
        for runner in map(runners.get, turns.preempt):
            assert runner.preemptible
            assert runner.throttled or runner.turn > TURN
            count += 1
    assert count


def test_memory_goes_to_the_guest_that_has_run_longest():
    for _, runners, turns in situations(2):
        waiting = sorted((it for it in runners.values() if it.throttled == MEMORY), key=lambda it: -it.turn)
        released = [it.id in turns.release for it in waiting]
        assert released == sorted(released, reverse=True)


def test_no_guest_is_let_into_the_floor_and_one_is_ended_only_after_a_stall_there():
    ended = set()
    for node, runners, turns in situations(3):
        budgets = {MEMORY: node.memory_budget, DISK: node.disk_budget}
        for name, mib in turns.release.items():
            assert not mib or mib < budgets[runners[name].throttled].last_mib
        for resource in turns.evict:
            assert budgets[resource].last_mib < 16
            sinking = resource == DISK and budgets[DISK].free_mib < budgets[DISK].floor_mib / 2
            seconds = SINKING if sinking else STALLED
            assert any(it.throttled == resource and it.waited > seconds for it in runners.values())
            ended.add(resource)
        if MEMORY in turns.evict:
            assert sum(it.preemptible and it.id not in turns.release for it in runners.values()) <= 1
    assert ended == {MEMORY, DISK}


@pytest.mark.parametrize(("idle_mib", "victim"), [(3000, "writer"), (30_000, "idle")])
def test_the_writer_is_ended_unless_another_has_written_far_more(idle_mib, victim):
    runners = [
        Runner("idle", 512, 10, idle_mib, 100, True),
        Runner("writer", 512, 10, 2000, 50, True, DISK, 2 * STALLED),
        Runner("neighbour", 512, 10, 20, 70, True, DISK, 2 * STALLED),
    ]
    assert take_turns(node_with(runners, 500), Load(), runners, {}, 1).evict == {DISK: victim}


@pytest.fixture
def clock(monkeypatch):
    clock = Mock(now=1000)
    for module in (delays, forecast):
        monkeypatch.setattr(module, "time", Mock(monotonic=lambda: clock.now))
    return clock


def test_waits_that_overlap_count_once_and_only_a_harmful_one_blames_the_platform(clock):
    account = DelayAccount(notify := Mock(), 1)
    with account.delay.waiting(clocks_run=False):
        clock.now += 10 * HARMFUL_SECONDS
        with account.delay.waiting(clocks_run=True):
            clock.now += 2
    assert account.owed() == account.delay.seconds == 10 * HARMFUL_SECONDS + 2
    account.settle()
    account.note_given_up(account.read())
    assert (account.owed(), [call.args[0] for call in notify.mock_calls]) == (0, [Notice.KIND_DELAYED])

    with account.delay.waiting(clocks_run=True):
        clock.now += HARMFUL_SECONDS + 1
    assert notify.call_args.args[0] == Notice.KIND_STARVED


async def test_a_deadline_stands_still_while_its_guest_is_held_back():
    delay, steps = delays.Delay(), []

    async def work():
        async with delay.timeout(0.01):
            with delay.waiting(clocks_run=True):
                await asyncio.sleep(0.05)
            steps.append("waited")
            await asyncio.Future()

    with pytest.raises(TimeoutError):
        await work()
    assert steps == ["waited"]


def test_the_forecast_learns_what_sandboxes_write_and_forgets_those_that_have_run_for_a_while(clock):
    disk = forecast.DiskForecast(1)

    def burst(mib):
        for number in range(forecast.SAMPLE):
            disk.add(str(number))
        coming = disk.coming_mib
        for seconds in (1, forecast.RAMP_SECONDS):
            clock.now += seconds
            disk.survey(lambda _: True, lambda _: mib)
        assert disk.coming_mib == 0
        return coming // forecast.SAMPLE

    assert [burst(500), burst(500)] == [64, 500]
    assert [burst(1) for _ in range(6)][-1] == 1
