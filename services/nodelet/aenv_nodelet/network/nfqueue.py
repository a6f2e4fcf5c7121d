"""Packets that the firewall holds until this process has judged them, over nfnetlink_queue.

While no process listens they are dropped, so TCP sends them again.
"""

import contextlib
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

from aenv_core.errors import AenvError
from aenv_nodelet.network import netlink
from aenv_nodelet.network.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, attribute, message, nested

NFQNL_MSG_PACKET, NFQNL_MSG_VERDICT, NFQNL_MSG_CONFIG = 0x300, 0x301, 0x302
NFQA_PACKET_HDR, NFQA_VERDICT_HDR, NFQA_MARK, NFQA_PAYLOAD = 1, 2, 3, 10
NFQA_CFG_CMD, NFQA_CFG_PARAMS, NFQNL_CFG_CMD_BIND, NFQNL_COPY_PACKET = 1, 2, 1, 2
NF_DROP, NF_REPEAT = 0, 4
SO_RCVBUFFORCE, SOL_NETLINK, NETLINK_NO_ENOBUFS = 33, 270, 5
# family, version, and the queue's number
NFGENMSG = bytes([socket.AF_INET, 0, 0, 0])
# The kernel doubles this. It holds no more than 1,024 packets either.
BUFFER_BYTES = 2 << 20

NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END, NFNL_SUBSYS_NFTABLES = 16, 17, 10
NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE = 0xA03, 0xA06
NFTA_TABLE, NFTA_CHAIN_NAME, NFTA_RULE_CHAIN, NFTA_RULE_EXPRESSIONS = 1, 3, 2, 4
NFTA_LIST_ELEM, NFTA_EXPR_NAME, NFTA_EXPR_DATA = 1, 1, 2
NFTA_QUEUE_NUM, NFTA_TARGET_NAME, NFTA_TARGET_REV, NFTA_TARGET_INFO = 1, 1, 2, 3
# Two ways to say "queue 0". Some kernels have only iptables' target, which no nft script can name.
_EXPRESSIONS = {
    b"queue\0": attribute(NFTA_QUEUE_NUM, bytes(2)),
    b"target\0": attribute(NFTA_TARGET_NAME, b"NFQUEUE\0")
    + attribute(NFTA_TARGET_REV, (3).to_bytes(4))
    + attribute(NFTA_TARGET_INFO, struct.pack("=HHH2x", 0, 1, 0)),
}


class Packet(NamedTuple):
    id: bytes
    mark: int
    data: bytes


class Queue(netlink.Netlink):
    """That of the calling thread's network namespace. Large packets come cut into segments."""

    def __init__(self) -> None:
        super().__init__(netlink.NETFILTER)
        try:
            self.socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES)
            self.socket.setsockopt(SOL_NETLINK, NETLINK_NO_ENOBUFS, 1)
            bind = attribute(NFQA_CFG_CMD, bytes([NFQNL_CFG_CMD_BIND, 0, 0, 0]))
            whole = attribute(NFQA_CFG_PARAMS, struct.pack("!IB", 0xFFFF, NFQNL_COPY_PACKET))
            # With no acknowledgement, which packets could overtake. Only an error is answered, and at once.
            self.socket.send(message(NFQNL_MSG_CONFIG, NFGENMSG + bind + whole))
            self.socket.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                netlink.check(self.socket.recv(4096, socket.MSG_PEEK), "listen to the firewall's queue")
        except BaseException:
            self.socket.close()
            raise

    def receive(self) -> Packet | None:
        with contextlib.suppress(BlockingIOError):
            while True:
                data = self.socket.recv(0x11000)
                # Anything else says that a packet was gone before its verdict, as when its link was deleted.
                if netlink.HEADER.unpack_from(data)[1] == NFQNL_MSG_PACKET:
                    found = netlink.attributes(data, netlink.HEADER.size + len(NFGENMSG))
                    mark = int.from_bytes(found.get(NFQA_MARK, b""))
                    return Packet(found[NFQA_PACKET_HDR][:4], mark, found[NFQA_PAYLOAD])
        return None

    def answer(self, marks: Iterable[tuple[Packet, int | None]]) -> None:
        """Sends each packet through its chain again with that mark, or for None drops it."""
        verdicts = (
            attribute(NFQA_VERDICT_HDR, (NF_DROP if mark is None else NF_REPEAT).to_bytes(4) + packet.id)
            + attribute(NFQA_MARK, (mark or 0).to_bytes(4))
            for packet, mark in marks
        )
        if batch := b"".join(message(NFQNL_MSG_VERDICT, NFGENMSG + verdict) for verdict in verdicts):
            self.socket.send(batch)


def add_chain(table: str, chain: str) -> None:
    """Gives that table of the family `ip` a chain that queues every packet, unless it has the chain."""
    place, name = NFGENMSG + attribute(NFTA_TABLE, f"{table}\0".encode()), f"{chain}\0".encode()
    edge = bytes(2) + NFNL_SUBSYS_NFTABLES.to_bytes(2)
    for kind, data in _EXPRESSIONS.items():
        expression = nested(NFTA_LIST_ELEM, attribute(NFTA_EXPR_NAME, kind), nested(NFTA_EXPR_DATA, data))
        rule = attribute(NFTA_RULE_CHAIN, name) + nested(NFTA_RULE_EXPRESSIONS, expression)
        with netlink.Netlink(netlink.NETFILTER) as kernel:
            kernel.socket.send(
                message(NFNL_MSG_BATCH_BEGIN, edge)
                + message(
                    NFT_MSG_NEWCHAIN, place + attribute(NFTA_CHAIN_NAME, name), NLM_F_CREATE | NLM_F_EXCL
                )
                + message(NFT_MSG_NEWRULE, place + rule, NLM_F_CREATE | NLM_F_ACK)
                + message(NFNL_MSG_BATCH_END, edge)
            )
            with contextlib.suppress(FileNotFoundError):
                with contextlib.suppress(FileExistsError):
                    netlink.check(kernel.socket.recv(4096), "add the firewall's queue")
                return
    raise AenvError("cannot allow a domain: the node's kernel has neither nft_queue nor xt_NFQUEUE")
