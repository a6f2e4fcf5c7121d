"""Addresses in private networks, and the packets that a hub writes, on seeded random input."""

import random
from ipaddress import IPv4Address, IPv4Network

import pytest

from aenv_core import networks
from aenv_core.errors import AlreadyExists
from aenv_core.v1.sandbox_pb2 import Membership
from aenv_nodelet.network import packets

SUBNETS = ["10.1.0.0/29", "10.1.0.0/24", "10.2.0.0/29", ""]


@pytest.mark.parametrize("seed", range(20))
def test_no_two_members_share_an_address_and_each_keeps_its_own(seed):
    rng, members = random.Random(seed), {}
    for _ in range(100):
        own = members.pop(name := rng.randrange(9), None)
        wanted = Membership(network="net")
        for subnet in rng.sample(SUBNETS[rng.randrange(2) :: 2], rng.randrange(3)):
            wanted.interfaces.add(subnet=subnet)
        networks.validate(wanted)
        try:
            members[name] = networks.assign(wanted, members.values(), own)
        except AlreadyExists:
            continue
        before = {it.subnet: it.address for it in own.interfaces} if own else {}
        assert all(before.get(it.subnet, it.address) == it.address for it in members[name].interfaces)
        interfaces = [it for member in members.values() for it in member.interfaces]
        assert len({it.address for it in interfaces}) == len(interfaces)
        assert all(IPv4Address(it.address) in IPv4Network(it.subnet) for it in interfaces)
        assert not {"10.1.0.0/29", "10.1.0.0/24"} <= {it.subnet for it in interfaces}
    assert members


def is_summed(data):
    total = sum(int.from_bytes(data[at : at + 2].ljust(2, b"\0")) for at in range(0, len(data), 2))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total == 0xFFFF


def test_an_unreachable_host_is_told_with_right_checksums_and_no_error_answers_an_error():
    rng = random.Random(0)
    for _ in range(2000):
        words = rng.randrange(5, 16)
        packet = bytearray(rng.randbytes(4 * words + rng.randrange(40)))
        packet[0], packet[9] = 0x40 | words, rng.choice((6, 17))
        reply = packets.unreachable(bytes(packet))
        assert (is_summed(reply[:20]), is_summed(reply[20:])) == (True, True)
        assert (reply[12:20], reply[28:]) == (packet[16:20] + packet[12:16], packet[: 4 * words + 8])
        assert packets.unreachable(reply) is None
