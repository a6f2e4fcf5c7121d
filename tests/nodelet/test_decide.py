"""Properties of the control loop's decisions, over seeded random nodes."""

import random

import pytest

from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.guests.room import Claim, Purpose
from aenv_nodelet.pressure import limits
from aenv_nodelet.pressure.decide import (
    MAX_FORGOTTEN,
    Candidate,
    Load,
    Policy,
    Waiting,
    decide,
    disk_refusal,
    lacking_mib,
    refusal,
)
from aenv_nodelet.pressure.measurement import SERVICES_MIB, Granted, Measurement, Supply

STALLED = 10


def situations(seed, count=2000):
    chance = random.Random(seed)

    def supply():
        total = chance.choice([1000, 8000, 64000])
        return Supply(int(total * chance.random() ** 2), total)

    def waiting():
        claim = Claim(chance.choice(list(Purpose)), chance.randint(0, 700), chance.choice([0, 300]))
        return Waiting(claim, age := chance.uniform(0, 3 * STALLED), chance.uniform(0, age))

    for _ in range(count):
        node = Measurement(
            [supply() for _ in range(chance.randint(1, 2))],
            [supply()] * chance.randint(0, 1),
            supply(),
            held_mib=chance.choice([0, 500, 5000]),
            capture_mib=chance.choice([0, 512]),
            services_mib=chance.choice([None, 300]),
        )
        line = [waiting() for _ in range(chance.randint(0, 6))]
        load = Load(
            line=sorted(line, key=lambda it: (it.claim.purpose, -it.age)),
            granted_mib=chance.choice([0, chance.randint(0, 500)]),
            captures_left=chance.randint(0, 3),
            wanted_mib=chance.choice([0, 0, 100]),
            freeing_mib=chance.choice([0, chance.randint(0, 2000)]),
            candidates=[
                Candidate(str(n), chance.randint(1, 900), chance.random() < 0.3)
                for n in range(chance.randint(0, 8))
            ],
            stored=chance.randint(0, 1000),
        )
        policy = Policy(chance.choice([0, 15, 50]), STALLED, chance.randint(0, 1000))
        yield node, load, policy, decide(node, load, policy)


def granted(load, decision):
    return [load.line[place] for place in decision.grants]


def test_claims_never_get_the_floor_and_only_captures_get_the_headroom():
    seen = set()
    for node, load, _, decision in situations(1):
        memory, disk = load.granted_mib, 0
        for claim in (waiting.claim for waiting in granted(load, decision)):
            memory, disk, budget = memory + claim.memory_mib, disk + claim.disk_mib, node.memory_budget
            most = budget.last_mib if claim.purpose is Purpose.CAPTURE else budget.spare_mib
            assert not claim.memory_mib or memory <= most
            assert not claim.disk_mib or disk <= node.disk_budget.last_mib
            seen.add(claim.purpose)
        assert (
            sum(it.claim.purpose is Purpose.CAPTURE for it in granted(load, decision)) <= load.captures_left
        )
    assert seen == set(Purpose)


def test_only_a_stalled_claim_or_a_capture_passes_the_nodes_own_limit():
    passed = 0
    for node, load, _, decision in situations(2):
        taken = load.granted_mib
        for waiting in granted(load, decision):
            taken += waiting.claim.memory_mib
            over = waiting.claim.memory_mib and any(taken > limit.free_mib for limit in node.configured)
            if over and waiting.claim.purpose is not Purpose.CAPTURE:
                assert waiting.stalled > STALLED
                passed += 1
    assert passed


def test_wakes_and_starts_keep_their_order_and_come_after_throttled_guests():
    for _, load, _, decision in situations(3):
        places = [n for n, it in enumerate(load.line) if it.claim.purpose is not Purpose.CAPTURE]
        served = [place for place in decision.grants if place in places]
        assert served == places[: 0 if load.wanted_mib else len(served)]


def test_pressure_takes_the_longest_idle_and_no_more_than_it_needs():
    for node, load, policy, decision in situations(4):
        lacking = lacking_mib(node, load, policy) - load.freeing_mib
        victims = [it for it in load.candidates if decision.looks.get(it.id)]
        assert victims == load.candidates[: len(victims)]
        assert sum(it.held_mib for it in victims) >= lacking or victims == load.candidates
        assert not victims or sum(it.held_mib for it in victims[:-1]) < lacking
        assert decision.looks.keys() == {it.id for it in load.candidates if it.due or it in victims}
        if policy.reserve_percent and lacking + load.freeing_mib <= 0:
            assert node.memory_budget.spare_mib >= sum(it.claim.memory_mib for it in load.line)
            assert node.memory.free_mib >= node.memory.total_mib * policy.reserve_percent // 100


def test_a_node_whose_tasks_wait_for_memory_keeps_more_of_it_free():
    node, policy = Measurement([Supply(12000, 64000)], [], Supply()), Policy(15, STALLED, 0)
    assert (
        lacking_mib(node, Load(), policy) < 0 < lacking_mib(node._replace(stalled_percent=20), Load(), policy)
    )


def test_a_node_that_is_short_starts_nothing_ahead():
    for node, _, _, decision in situations(5):
        if any(decision.looks.values()) or node.memory.used_percent >= 65 or node.disk_budget.spare_mib < 0:
            assert not decision.may_prewarm
    roomy = Supply(900, 1000)
    assert decide(Measurement([roomy], [], roomy), Load(), Policy(15, 10, 0)).may_prewarm


def test_stored_sandboxes_are_forgotten_down_to_the_limit_a_few_at_a_time():
    for _, load, policy, decision in situations(6):
        assert 0 <= decision.forget <= MAX_FORGOTTEN
        assert decision.forget == MAX_FORGOTTEN or load.stored - decision.forget == min(
            load.stored, policy.max_stored
        )


def test_the_kernels_limits_leave_the_services_room_and_take_nothing_that_is_held():
    for node, load, *_ in situations(7):
        division, free = limits.divide(node, Granted(load.granted_mib)), min(node.enforced).free_mib
        assert division.guests > node.held_mib
        assert division.guests >= min(node.held_mib + load.granted_mib, node.limit_mib)
        assert node.services_mib is None or division.services > node.services_mib
        if node.memory_budget.last_mib >= 0:
            assert division.guests - node.held_mib <= free - SERVICES_MIB[0]
            growth = division.guests - node.held_mib + division.services - (node.services_mib or 0)
            assert growth <= free - limits.SLACK_MIB


@pytest.mark.parametrize(
    ("reserved", "wanted_mib", "configured", "words"),
    [
        ({}, 512, 4000, ""),
        ({"sandboxes": 10}, 512, 4000, "node.max_sandboxes"),
        ({"cpu_count": 20}, 512, 4000, "node.cpu_overcommit"),
        ({"memory_mib": 15500}, 512, 4000, "node.memory_overcommit"),
        ({}, 8001, 4000, "only 8000 MiB of memory"),
        ({}, 512, 100, "100 MiB of its memory"),
    ],
)
def test_a_refusal_names_the_limit(reserved, wanted_mib, configured, words):
    node = Measurement([Supply(4000, 8000)], [Supply(configured, 8000)], Supply())
    capacity = Capacity(cpu_count=20, memory_mib=16000, sandboxes=10)
    said = refusal(node, capacity, Capacity(**reserved), Resources(cpu_count=1, memory_mib=wanted_mib))
    assert words in said
    assert bool(said) == bool(words)


@pytest.mark.parametrize(
    ("free", "coming", "refused"),
    [(4000, 0, False), (4000, 2500, True), (1500, 0, True), (1500, None, False), (300, None, True)],
)
def test_a_new_sandbox_needs_the_disks_headroom_and_a_resume_only_its_floor(free, coming, refused):
    said = disk_refusal(Measurement([], [], Supply(free, 8000)), coming)
    assert (f"only {free} MiB of its disk" in said, bool(said)) == (refused, refused)
