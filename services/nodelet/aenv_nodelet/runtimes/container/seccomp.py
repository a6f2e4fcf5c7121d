"""The guest's system call filter.

It refuses what endangers the host's kernel, and what CRIU cannot capture. The second kind fails as it
would on a kernel without the feature, so that programs fall back. Calls newer than those reviewed here,
and those of the x32 ABI, fail with ENOSYS.
"""

import errno
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

from aenv_nodelet.linux import namespaces


class Call(NamedTuple):
    x86_64: int | None
    i386: int | None


AUDIT_ARCH = {"x86_64": 0xC000003E, "i386": 0x40000003}
# fchmodat2. From 424 on, all architectures number their calls alike.
NEWEST = 452

FORBIDDEN = {
    "mount": Call(165, 21),
    "umount": Call(None, 22),
    "umount2": Call(166, 52),
    "pivot_root": Call(155, 217),
    "setns": Call(308, 346),
    "swapon": Call(167, 87),
    "swapoff": Call(168, 115),
    "reboot": Call(169, 88),
    "kexec_load": Call(246, 283),
    "kexec_file_load": Call(320, None),
    "init_module": Call(175, 128),
    "finit_module": Call(313, 350),
    "delete_module": Call(176, 129),
    "acct": Call(163, 51),
    "quotactl": Call(179, 131),
    "quotactl_fd": Call(443, 443),
    "syslog": Call(103, 103),
    "bpf": Call(321, 357),
    "perf_event_open": Call(298, 336),
    "open_by_handle_at": Call(304, 342),
    "iopl": Call(172, 110),
    "ioperm": Call(173, 101),
}
ABSENT = {
    "add_key": Call(248, 286),
    "request_key": Call(249, 287),
    "keyctl": Call(250, 288),
    "userfaultfd": Call(323, 374),
    "fanotify_init": Call(300, 338),
    "lookup_dcookie": Call(212, 253),
    "mq_open": Call(240, 277),
    "pkey_alloc": Call(330, 381),
    "modify_ldt": Call(154, 123),
    "uselib": Call(134, 86),
    "ustat": Call(136, 62),
    "sysfs": Call(139, 135),
    "io_uring_setup": Call(425, 425),
    "io_uring_enter": Call(426, 426),
    "io_uring_register": Call(427, 427),
    "open_tree": Call(428, 428),
    "move_mount": Call(429, 429),
    "fsopen": Call(430, 430),
    "fsconfig": Call(431, 431),
    "fsmount": Call(432, 432),
    "fspick": Call(433, 433),
    # Its flags are behind a pointer, which a filter cannot follow. C libraries fall back to clone.
    "clone3": Call(435, 435),
    "mount_setattr": Call(442, 442),
    # A restore would silently lift the rules.
    "landlock_create_ruleset": Call(444, 444),
    "memfd_secret": Call(447, 447),
}
# It would flush every disk of the host, and wait for each. It succeeds and does nothing instead: a guest does
# not outlive its host, and each capture flushes its disks.
SYNC = Call(162, 36)
CLONE = Call(56, 120)
UNSHARE = Call(272, 310)
SOCKET = Call(41, 359)
SOCKETPAIR = Call(53, 360)
SETSOCKOPT = Call(54, 366)
IOCTL = Call(16, 54)
SECCOMP = Call(317, 354)
# Its arguments are behind a pointer, so what is checked for the three calls above cannot be checked here.
SOCKETCALL = Call(None, 102)
UNCHECKABLE_SOCKETCALLS = (1, 8, 14)  # socket, socketpair and setsockopt

NAMESPACES = (
    namespaces.CLONE_NEWNS
    | namespaces.CLONE_NEWCGROUP
    | namespaces.CLONE_NEWUTS
    | namespaces.CLONE_NEWIPC
    | namespaces.CLONE_NEWUSER
    | namespaces.CLONE_NEWPID
    | namespaces.CLONE_NEWNET
)
# Route, socket diagnostics and device events.
NETLINK_PROTOCOLS = (0, 4, 15)
IP_PROTOCOLS = (0, socket.IPPROTO_TCP, socket.IPPROTO_UDP, socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6)
SOCKET_TYPE_MASK = 0xF
TCP_ULP = 31
TIOCSETD = 0x5423
SECCOMP_FILTER_FLAG_NEW_LISTENER = 8

# Classic BPF, over struct seccomp_data.
INSTRUCTION = struct.Struct("HBBI")
LOAD, AND, JUMP, RETURN = 0x20, 0x54, 0x05, 0x06
JUMP_EQUAL, JUMP_GREATER, JUMP_ANY_BIT = 0x15, 0x25, 0x45
NUMBER_OFFSET, ARCH_OFFSET, ARGUMENTS_OFFSET = 0, 4, 16
RET_ALLOW, RET_ERRNO = 0x7FFF0000, 0x50000


def program() -> bytes:
    """The filter, for 64-bit and 32-bit programs."""
    code = _instruction(LOAD, ARCH_OFFSET)
    for machine, arch in AUDIT_ARCH.items():
        rules = _rules(machine)
        # A conditional jump cannot go that far.
        code += _instruction(JUMP_EQUAL, arch, if_true=1) + _instruction(JUMP, len(rules) // INSTRUCTION.size)
        code += rules
    return code + _fail(errno.ENOSYS)


def _rules(machine: str) -> bytes:
    def on(call: Call, body: bytes) -> bytes:
        number = getattr(call, machine)
        return b"" if number is None else _when(JUMP_EQUAL, number, body)

    allow = _instruction(RETURN, RET_ALLOW)
    forbid, absent = _fail(errno.EPERM), _fail(errno.ENOSYS)
    no_protocol = _fail(errno.EPROTONOSUPPORT)

    def refuse_bits(index: int, bits: int, refusal: bytes) -> bytes:
        return _argument(index) + _when(JUMP_ANY_BIT, bits, refusal) + allow

    def one_of(values: Iterable[int], body: bytes) -> bytes:
        return b"".join(_when(JUMP_EQUAL, value, body) for value in values)

    ip_socket = (
        _argument(1)
        + _instruction(AND, SOCKET_TYPE_MASK)
        + _when(JUMP_GREATER, socket.SOCK_RAW, _fail(errno.ESOCKTNOSUPPORT))
        + _argument(2)
        + one_of(IP_PROTOCOLS, allow)
        + no_protocol
    )
    any_socket = (
        _argument(0)
        + one_of([socket.AF_UNIX], allow)
        + one_of([socket.AF_INET, socket.AF_INET6], ip_socket)
        + one_of([socket.AF_NETLINK], _argument(2) + one_of(NETLINK_PROTOCOLS, allow) + no_protocol)
        + _fail(errno.EAFNOSUPPORT)
    )
    tcp_option = _argument(2) + one_of([TCP_ULP], _fail(errno.ENOENT)) + allow
    return b"".join(
        [
            _instruction(LOAD, NUMBER_OFFSET),
            # This closes x32 too, whose numbers have a high bit set.
            _when(JUMP_GREATER, NEWEST, absent),
            on(SYNC, _fail(0)),
            on(IOCTL, _argument(1) + one_of([TIOCSETD], forbid) + allow),
            on(CLONE, refuse_bits(0, NAMESPACES, forbid)),
            on(UNSHARE, refuse_bits(0, NAMESPACES | namespaces.CLONE_NEWTIME, forbid)),
            on(SOCKET, any_socket),
            on(SOCKETPAIR, any_socket),
            on(SOCKETCALL, _argument(0) + one_of(UNCHECKABLE_SOCKETCALLS, absent) + allow),
            on(SETSOCKOPT, _argument(1) + one_of([socket.IPPROTO_TCP], tcp_option) + allow),
            on(SECCOMP, refuse_bits(1, SECCOMP_FILTER_FLAG_NEW_LISTENER, _fail(errno.EINVAL))),
            *(on(call, forbid) for call in FORBIDDEN.values()),
            *(on(call, absent) for call in ABSENT.values()),
            allow,
        ]
    )


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return INSTRUCTION.pack(code, if_true, if_false, value)


def _when(jump: int, value: int, body: bytes) -> bytes:
    """`body`, which must end in a return, runs if the loaded word passes the test."""
    return _instruction(jump, value, if_false=len(body) // INSTRUCTION.size) + body


def _argument(index: int) -> bytes:
    """Loads the low half, which is all that the kernel reads of the arguments tested here."""
    return _instruction(LOAD, ARGUMENTS_OFFSET + 8 * index)


def _fail(number: int) -> bytes:
    return _instruction(RETURN, RET_ERRNO | number)
