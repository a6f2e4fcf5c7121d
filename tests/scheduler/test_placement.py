import random
from collections import Counter

from aenv_core.runtimes import Runtime
from aenv_scheduler.placement import (
    Candidate,
    Capacity,
    Requirements,
    Usage,
    choose,
    name_limits,
    suits,
)

RUNTIMES = [
    Runtime("firecracker", "1.14", "a"),
    Runtime("firecracker", "1.14", "b"),
    Runtime("container", "4", "a"),
]


def cases(count=3000):
    dice = random.Random(1)
    for _ in range(count):
        nodes = [
            Candidate(
                f"n{n}",
                dice.choice(RUNTIMES),
                Capacity(dice.randrange(16), dice.randrange(8192), dice.randrange(12)),
                Usage(dice.randrange(8), dice.randrange(4096), dice.randrange(3), dice.randrange(6)),
                has_template=dice.random() < 0.3,
                suspect=dice.random() < 0.2,
            )
            for n in range(dice.randrange(8))
        ]
        runtime, avoid = dice.choice([None, None, *RUNTIMES]), frozenset(dice.sample(["n0", "n1", "x"], 1))
        home, pinned = f"n{dice.randrange(9)}", dice.random() < 0.2
        yield (
            Requirements(dice.randint(1, 4), dice.randint(64, 2048), runtime, "", home, pinned, avoid),
            nodes,
            dice,
        )


def fits(need, node):
    used, most = node.usage, node.capacity
    return (
        (node.id == need.home if need.pinned else node.id not in need.avoid)
        and (need.runtime is None or need.runtime == node.runtime)
        and used.cpu_count + need.cpu_count <= most.cpu_count
        and used.memory_mib + need.memory_mib <= most.memory_mib
        and used.starting + used.running + 1 <= most.sandboxes
    )


def test_a_node_is_chosen_whenever_one_fits_and_only_then_in_any_order():
    placed = 0
    for need, nodes, dice in cases():
        fitting, chosen = [node for node in nodes if fits(need, node)], choose(need, nodes)
        assert chosen in (fitting or [None])
        assert choose(need, dice.sample(nodes, len(nodes))) == chosen
        if chosen:
            placed += 1
            assert not chosen.suspect or all(node.suspect for node in fitting)
        elif suiting := [node for node in nodes if suits(need, node)]:
            assert "(node." in name_limits(need, suiting)
    assert 500 < placed < 2500


def test_the_chosen_node_stays_chosen_when_it_empties_or_gains_the_template():
    for need, nodes, _ in cases():
        if chosen := choose(need, nodes):
            for better in (chosen._replace(usage=Usage()), chosen._replace(has_template=True)):
                assert choose(need, [better if node == chosen else node for node in nodes]) == better


def test_nodes_fill_in_proportion_to_their_size():
    nodes = {
        f"n{size}": Candidate(f"n{size}", RUNTIMES[0], Capacity(9999, size * 51200, 9999), Usage())
        for size in (1, 3)
    }
    placed = Counter()
    for _ in range(200):
        node = choose(Requirements(1, 512), nodes.values())
        nodes[node.id] = node._replace(usage=node.usage.plus(Usage(1, 512, running=1)), has_template=True)
        placed[node.id] += 1
    assert 44 <= placed["n1"] <= 56


def test_a_paused_sandbox_stays_home_until_home_is_much_busier():
    def place(running):
        home = Candidate("home", RUNTIMES[0], Capacity(999, 999_999, 100), Usage(running=running))
        return choose(Requirements(1, 512, home="home"), [home, home._replace(id="empty", usage=Usage())]).id

    assert (place(20), place(30)) == ("home", "empty")


def test_only_several_sandboxes_together_may_be_larger_than_their_host():
    node = Candidate("n", RUNTIMES[0], Capacity(99, 99_999, 99), Usage(), host_memory_mib=4096)
    assert choose(Requirements(1, 4096), [node]) == node
    assert choose(Requirements(1, 4097), [node]) is None
    assert choose(Requirements(2, 8192, largest_mib=4096), [node]) == node
    assert choose(Requirements(2, 8192, largest_mib=4097), [node]) is None
