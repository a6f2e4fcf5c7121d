"""The parts that need no kernel: the wire format, the filter for both architectures, and placement."""

import collections
import errno
import random
import socket
import struct

import pytest

from aenv_nodelet.linux.cgroups import MemoryUse
from aenv_nodelet.runtimes.container import cpus, criu, meminfo, seccomp


def test_the_cause_of_a_failure_is_its_first_errors_made_printable():
    log = (
        "Error (criu/util.c:1): rlimit: Can't setup RLIMIT_NOFILE for self: Operation not permitted\n"
        "Error (criu/a.c:1): no file \x1b[2J\nError (criu/a.c:1): no file \x1b[2J\n"
        "  1: Error (criu/b.c:2): second\nError (criu/c.c:3): third\nError (criu/d.c:4): fourth\n"
    )
    assert criu.cause(log) == "no file ?[2J; second; third"
    assert criu.cause("") == "it logged nothing"


def verdict(machine, number, *arguments, arch=None, mask=0xFFFF):
    """The errno that the filter gives a call, or 0 if it allows it."""
    data = struct.pack("IIQ6Q", number, arch or seccomp.AUDIT_ARCH[machine], 0, *(*arguments, *[0] * 6)[:6])
    program = list(struct.iter_unpack("HBBI", seccomp.program()))
    at = word = 0
    while True:
        code, if_true, if_false, value = program[at]
        at += 1
        if code == 0x06:
            return value & mask
        if code == 0x20:
            (word,) = struct.unpack_from("I", data, value)
        elif code == 0x05:
            at += value
        elif code == 0x54:
            word &= value
        else:
            at += if_true if {0x15: word == value, 0x25: word > value, 0x45: word & value}[code] else if_false


@pytest.mark.parametrize("machine", ["x86_64", "i386"])
def test_the_filter_refuses_what_it_lists_and_nothing_else(machine):
    def numbers(*calls):
        return {getattr(call, machine) for call in calls} - {None}

    expected = dict.fromkeys(numbers(*seccomp.FORBIDDEN.values()), errno.EPERM)
    expected |= dict.fromkeys(numbers(*seccomp.ABSENT.values()) | set(range(453, 480)), errno.ENOSYS)
    expected |= dict.fromkeys(numbers(seccomp.SOCKET, seccomp.SOCKETPAIR), errno.EAFNOSUPPORT)
    assert {number: refusal for number in range(480) if (refusal := verdict(machine, number))} == expected

    arm64, x32 = 0xC00000B7, 0x40000000
    assert verdict(machine, 1, arch=arm64) == verdict(machine, x32 | 1) == errno.ENOSYS
    clone, make_socket = getattr(seccomp.CLONE, machine), getattr(seccomp.SOCKET, machine)
    thread, new_user = 0x3D0F00, 0x10000000
    assert (verdict(machine, clone, thread), verdict(machine, clone, new_user)) == (0, errno.EPERM)
    assert verdict(machine, make_socket, socket.AF_INET6, socket.SOCK_STREAM | socket.SOCK_CLOEXEC, 6) == 0
    assert verdict(machine, make_socket, 1 << 32 | socket.AF_VSOCK, socket.SOCK_STREAM) == errno.EAFNOSUPPORT
    assert verdict(machine, make_socket, socket.AF_INET, socket.SOCK_STREAM, 132) == errno.EPROTONOSUPPORT
    assert verdict(machine, make_socket, socket.AF_NETLINK, socket.SOCK_RAW, 12) == errno.EPROTONOSUPPORT


@pytest.mark.parametrize(("machine", "sync", "syncfs"), [("x86_64", 162, 306), ("i386", 36, 344)])
def test_sync_succeeds_without_reaching_the_kernel_and_syncfs_reaches_it(machine, sync, syncfs):
    assert verdict(machine, sync, mask=-1) == seccomp.RET_ERRNO
    assert verdict(machine, syncfs, mask=-1) == seccomp.RET_ALLOW


def test_a_32_bit_program_makes_no_socket_that_the_filter_cannot_check():
    refused = [call for call in range(21) if verdict("i386", seccomp.SOCKETCALL.i386, call)]
    assert refused == [1, 8, 14]


def test_guests_get_the_least_shared_cpus(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 3, 6, 7})
    node = cpus.Cpus()
    node.take(first := cpus.Pinning(None, node.choose(3)))
    node.take(second := cpus.Pinning(None, node.choose(1)))
    assert sorted(first.cpus + second.cpus) == sorted(node.choose(99)) == [2, 3, 6, 7]
    node.give_back(second)
    assert node.choose(1) == second.cpus


def test_a_round_of_balancing_looks_at_a_few_guests_and_at_all_in_time():
    node, looks = cpus.Cpus(), collections.Counter()

    class FakePinning:
        cpus, on_move = [], True

        def is_busy(self):
            looks[self] += 1
            return self is guests[-1]

    guests = [FakePinning() for _ in range(10 * cpus.LOOKS_PER_ROUND)]
    for guest in guests:
        node.take(guest)
    for _ in range(10):
        node._balance({})

    assert [looks[guest] for guest in guests] == [1] * (len(guests) - 1) + [10]


def test_busy_guests_are_spread_until_none_waits_beside_an_idle_cpu():
    chance = random.Random(3)
    for _ in range(300):
        count = chance.randint(2, 8)
        busy = {n: chance.sample(range(count), chance.randint(1, 2)) for n in range(chance.randint(0, 9))}
        sizes = {guest: len(pinned) for guest, pinned in busy.items()}
        for _ in range(10):
            used = [cpu for pinned in busy.values() for cpu in pinned]
            moves = cpus.spread(busy, {cpu: float(cpu not in used) for cpu in range(count)})
            busy |= moves
        sharing = [used.count(cpu) for cpu in range(count)]
        assert not moves
        assert max(sharing) - min(sharing) <= 1
        assert {guest: len(set(pinned)) for guest, pinned in busy.items()} == sizes
    assert not cpus.spread({"a": [0], "b": [0]}, {0: 0.5, 1: 1})


def test_a_threads_own_choice_of_cpus_follows_its_guest():
    assert cpus.translate({4, 5}, [4, 5], [8, 2]) == {2, 8}
    assert cpus.translate({5}, [4, 5], [8, 2]) == {2}
    assert cpus.translate({0, 4}, [4, 5], [8, 2]) == {0, 4}


def test_meminfo_keeps_its_length_whatever_is_used():
    chance = random.Random(4)
    for _ in range(300):
        total = chance.getrandbits(chance.randint(26, 42))
        use = MemoryUse(*(chance.randrange(2 * total + 1) for _ in MemoryUse._fields))
        assert len(meminfo.render(total, use)) == len(meminfo.render(total))
