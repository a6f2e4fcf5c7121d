"""Properties of the control loop's decisions, over seeded random nodes."""

import random

import pytest

from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.pressure.decide import (
    MAX_FORGOTTEN,
    Candidate,
    Load,
    Measurement,
    Policy,
    Supply,
    Wake,
    decide,
    refusal,
)

STALLED = 10


def situations(seed, count=2000):
    chance = random.Random(seed)

    def supply():
        total = chance.choice([1000, 8000, 64000])
        return Supply(int(total * chance.random() ** 2), total)

    for _ in range(count):
        node = Measurement(
            [supply() for _ in range(chance.randint(1, 2))], [supply()] * chance.randint(0, 1), supply()
        )
        waits = sorted((chance.uniform(0, 2 * STALLED) for _ in range(chance.randint(0, 6))), reverse=True)
        load = Load(
            wakes=[Wake(chance.randint(0, 700), waited) for waited in waits],
            granted_mib=chance.choice([0, chance.randint(0, 500)]),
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
    return [wake for wake, problem in zip(load.wakes, decision.wakes, strict=False) if not problem]


def test_wakes_never_get_more_than_the_kernel_would_give():
    for node, load, _, decision in situations(1):
        if wakes := granted(load, decision):
            assert load.granted_mib + sum(wake.mib for wake in wakes) <= min(node.enforced).free_mib


def test_only_a_stalled_wake_is_refused_or_passes_the_nodes_own_limit():
    refused = passed = 0
    for node, load, _, decision in situations(2):
        taken = load.granted_mib
        for wake, problem in zip(load.wakes, decision.wakes, strict=False):
            if problem or taken + wake.mib > node.memory.free_mib:
                assert wake.waited > STALLED
                refused, passed = refused + bool(problem), passed + (not problem)
            taken += 0 if problem else wake.mib
    assert refused
    assert passed


def test_the_first_wake_that_waits_on_does_not_fit_and_has_not_stalled():
    for node, load, _, decision in situations(3):
        for wake in load.wakes[len(decision.wakes) :][:1]:
            taken = load.granted_mib + sum(wake.mib for wake in granted(load, decision))
            assert taken + wake.mib > node.memory.free_mib
            assert wake.waited <= STALLED or decision.found_room


def test_pressure_takes_the_longest_idle_and_no_more_than_it_needs():
    for node, load, policy, decision in situations(4):
        asked = sum(wake.mib for wake in [*granted(load, decision), *load.wakes[len(decision.wakes) :]])

        def has_reserve(freed, node=node, policy=policy, taken=asked + load.granted_mib - load.freeing_mib):
            return not policy.reserve_percent or all(
                limit.free_mib + freed - taken >= int(limit.total_mib * policy.reserve_percent / 100)
                for limit in (*node.enforced, *node.configured)
            )

        victims = [it for it in load.candidates if decision.looks.get(it.id)]
        assert victims == load.candidates[: len(victims)]
        assert has_reserve(sum(it.held_mib for it in victims)) or victims == load.candidates
        assert not victims or not has_reserve(sum(it.held_mib for it in victims[:-1]))
        assert decision.looks.keys() == {it.id for it in load.candidates if it.due or it in victims}


def test_a_node_that_is_short_starts_nothing_ahead():
    for node, _, _, decision in situations(5):
        if any(decision.looks.values()) or node.memory.used_percent >= 65:
            assert not decision.may_prewarm
    assert decide(Measurement([Supply(900, 1000)], [], Supply()), Load(), Policy(15, 10, 0)).may_prewarm


def test_stored_sandboxes_are_forgotten_down_to_the_limit_a_few_at_a_time():
    for _, load, policy, decision in situations(6):
        assert 0 <= decision.forget <= MAX_FORGOTTEN
        assert decision.forget == MAX_FORGOTTEN or load.stored - decision.forget == min(
            load.stored, policy.max_stored
        )


@pytest.mark.parametrize(
    ("reserved", "wanted_mib", "memory", "disk", "words"),
    [
        ({}, 512, 4000, 4000, ""),
        ({"sandboxes": 10}, 512, 4000, 4000, "node.max_sandboxes"),
        ({"cpu_count": 20}, 512, 4000, 4000, "node.cpu_overcommit"),
        ({"memory_mib": 15500}, 512, 4000, 4000, "node.memory_overcommit"),
        ({}, 8001, 4000, 4000, "only 8000 MiB of memory"),
        ({}, 512, 100, 4000, "100 MiB of its memory"),
        ({}, 512, 4000, 100, "100 MiB of its disk"),
    ],
)
def test_a_refusal_names_the_limit(reserved, wanted_mib, memory, disk, words):
    node = Measurement([Supply(memory, 8000)], [], Supply(disk, 8000))
    capacity = Capacity(cpu_count=20, memory_mib=16000, sandboxes=10)
    said = refusal(node, capacity, Capacity(**reserved), Resources(cpu_count=1, memory_mib=wanted_mib))
    assert words in said
    assert bool(said) == bool(words)
