"""The host settings that sandboxes' outbound traffic needs beyond the nodelet's own table.

That is forwarding, and an exception where iptables refuses forwarded packets, as Docker makes it do.

net.ipv4.ip_forward is left alone. Where it is off, each link by which replies may come gets its own switch
turned on, behind a guard that lets no connection start there. So whoever turns ip_forward on later is known
to want a router, and Docker, finding it off, still protects its containers as it does on any such host.

All clusters on a host share these, so one record lists what was changed and which clusters rely on it, and
the last to go puts it back. The record is under /run: a reboot forgets it along with the changes.
"""

import asyncio
import contextlib
import errno
import fcntl
import itertools
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

import structlog

from aenv_cli import host_firewall
from aenv_cli.host_firewall import iptables, run, run_json
from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.files import write_atomically
from aenv_core.tables import LINK_PREFIX

log = structlog.get_logger()

RECORDS = Path("/run/aenv-forwarding")
RECORD_VERSION = 2
IP_FORWARD = Path("/proc/sys/net/ipv4/ip_forward")
LINKS = Path("/proc/sys/net/ipv4/conf")
SO_NETNS_COOKIE, NETLINK_NETFILTER, NFNLGRP_NFTABLES = 71, 12, 7
GUARD = f"ip {LINK_PREFIX}_forwarding"
_DROP_GUARD = f"add table {GUARD}; delete table {GUARD}"
LOOK_SECONDS = 1.0
# The legacy iptables announces no change, so every so many looks are thorough.
THOROUGH_LOOKS = 30


@dataclass
class _Record:
    version: int = RECORD_VERSION
    homes: list[str] = field(default_factory=list)
    # The numbers of the links whose forwarding was turned on, and the script of the guard that was loaded.
    opened: list[int] = field(default_factory=list)
    guard: str = ""
    # Each is a program and the rule that it added.
    rules: list[list[str]] = field(default_factory=list)
    # Version 1 turned ip_forward on, and noted the host's links here.
    links: list[str] | None = None

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self)).encode())


def enable(settings: Settings) -> list[str]:
    """Returns a sentence for each change, and for each obstacle that is the operator's to remove."""
    with _record() as (record, path):
        record.homes = sorted({*record.homes, str(settings.home)})
        record.save(path)
        changes = _apply(record, path)
    return changes + [
        f"Sandboxes cannot connect out: {cause}." for cause in host_firewall.refusals("forward")
    ]


async def maintain(settings: Settings) -> None:
    """Keeps up what `enable` did, through new links, firewall reloads and Docker's start, until cancelled."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_NETFILTER) as news:
        news.bind((0, 1 << NFNLGRP_NFTABLES - 1))
        forwards = _forwards()
        for look in itertools.count():
            try:
                forwarded, forwards = forwards, _forwards()
                has_changed = _has_news(news) or forwards != forwarded or (not forwards and _closed_links())
                if has_changed or not look % THOROUGH_LOOKS:
                    for change in await asyncio.to_thread(_repair, settings):
                        log.info(change)
            except (AenvError, OSError) as error:
                log.error("cannot keep the host forwarding sandboxes' traffic", cause=str(error))
            await asyncio.sleep(LOOK_SECONDS)


def undo(settings: Settings) -> None:
    """Removes what `enable` added, unless another cluster or a sandbox still needs it."""
    if not _record_path().exists():
        return
    with _record() as (record, path):
        record.homes = [home for home in record.homes if home != str(settings.home)]
        links = dict(socket.if_nameindex())
        if record.homes or any(link.startswith(LINK_PREFIX) for link in links.values()):
            record.save(path)
            return
        for program, rule in record.rules:
            iptables(program, f"-D {rule}")
        _give_up_ip_forward(record)
        for number in links.keys() & record.opened if not _forwards() else ():
            _switch(LINKS / links[number] / "forwarding", False)
        if record.opened:
            run("nft", _DROP_GUARD)
        path.unlink(missing_ok=True)


def problems(settings: Settings) -> list[str]:
    """Why sandboxes could not connect out as the host is now, each with its cure. Changes nothing."""
    found = []
    if not _forwards() and _closed_links():
        found.append("IP forwarding is off; `aenv up` turns it on, for sandboxes alone")
    for program, missing in host_firewall.missing_exceptions().items():
        cure = " and ".join(f"`{program} {arguments}`" for arguments in missing)
        found.append(f"{program} refuses forwarded traffic; `aenv up` adds an exception, as does {cure}")
    found += [f"sandboxes' traffic cannot leave: {cause}" for cause in host_firewall.refusals("forward")]
    if own := _allowed_own_address(settings):
        causes = host_firewall.refusals("input")
        found += [f"network.allow opens this host's {own} to sandboxes, but {cause}" for cause in causes]
    for route in run_json("ip", "-json", "-4", "route") or ():
        if route["dst"] != "default" and not route.get("dev", "").startswith(LINK_PREFIX):
            block = IPv4Network(route["dst"])
            # A VPN's two halves of the default route overlap everything.
            if block.prefixlen >= 8 and block.overlaps(settings.network.pool):
                found.append(
                    f"network.pool ({settings.network.pool}) overlaps the host's route to {block}; "
                    "set it to a range that is not in use"
                )
    return found


def _allowed_own_address(settings: Settings) -> IPv4Address | None:
    """Only through one does a sandbox's traffic meet the host's input chains. Its DNS ends in its slot."""
    links = run_json("ip", "-json", "-4", "address") or ()
    own = (IPv4Address(entry["local"]) for link in links for entry in link["addr_info"])
    allowed = (address for address in own if any(address in block for block in settings.network.allow))
    return next((address for address in allowed if not address.is_loopback), None)


def _repair(settings: Settings) -> list[str]:
    with _record() as (record, path):
        return _apply(record, path) if str(settings.home) in record.homes else []


def _apply(record: _Record, path: Path) -> list[str]:
    """Each change is recorded first, so `undo` finds it after a crash."""
    changes = []
    _give_up_ip_forward(record)
    if not _forwards():
        changes += _open_links(record, path)
    elif record.opened:
        run("nft", _DROP_GUARD, check=True)
        record.opened, record.guard = [], ""
        changes.append(
            "Something else has turned on net.ipv4.ip_forward, so aenv no longer limits forwarding."
        )
    record.save(path)
    for program, missing in host_firewall.missing_exceptions().items():
        for arguments in missing:
            if (added := [program, f"FORWARD {arguments.split(maxsplit=3)[3]}"]) not in record.rules:
                record.rules.append(added)
                record.save(path)
            iptables(program, arguments, check=True)
        changes.append(
            f"Let sandboxes' traffic through the FORWARD chain of {program}, which refuses the rest."
        )
    return changes


def _open_links(record: _Record, path: Path) -> list[str]:
    closed = _closed_links(sandboxes_too=True)
    links = [
        link
        for link in run_json("ip", "-json", "-details", "link", check=True)
        if link["ifindex"] in record.opened
        or (link["ifname"] in closed and not link["ifname"].startswith(LINK_PREFIX))
    ]
    record.opened = [link["ifindex"] for link in links]
    record.save(path)
    script = _guard(links)
    if script != record.guard or (links and "drop" not in run("nft", f"list table {GUARD}")):
        run("nft", script, check=True)
        record.guard = script
    # One that has come since the listing, or been renamed, is not guarded yet.
    guarded = sorted(closed & {link["ifname"] for link in links})
    for name in [*guarded, *(name for name in closed if name.startswith(LINK_PREFIX))]:
        _switch(LINKS / name / "forwarding", True)
    return [f"Turned on IP forwarding for sandboxes alone, through {', '.join(guarded)}."] if guarded else []


def _guard(links: list[dict[str, Any]]) -> str:
    """It passes replies and published ports, so Docker and libvirt work even if nobody is left to lift it."""
    if not links:
        return _DROP_GUARD
    # With br_netfilter, the frames that a bridge merely switches come through the forward hook too.
    switched = "\n".join(
        f"iif {link['ifindex']} oif {link['ifindex']} ether daddr != {link['address']} accept"
        for link in links
        if link.get("linkinfo", {}).get("info_kind") == "bridge"
    )
    return f"""{_DROP_GUARD}
table {GUARD} {{
  chain forward {{
    type filter hook forward priority filter - 1;
    ct state established,related accept
    ct status dnat accept
    {switched}
    iif {{ {", ".join(str(link["ifindex"]) for link in links)} }} drop
  }}
}}"""


def _give_up_ip_forward(record: _Record) -> None:
    # A link that has come since, such as Docker's bridge, may rely on it.
    others = {name for _, name in socket.if_nameindex() if not name.startswith(LINK_PREFIX)}
    if record.links is not None and others <= set(record.links):
        _switch(IP_FORWARD, False)
    record.links = None


def _has_news(news: socket.socket) -> bool:
    """Empties the queue: after an overflow the kernel sends nothing more until then."""
    had_any = False
    while True:
        try:
            news.recv(1)
        except BlockingIOError:
            return had_any
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
        had_any = True


def _record_path() -> Path:
    # Named after the network namespace, by a number that is never used twice.
    with socket.socket() as probe:
        return RECORDS / f"{probe.getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8).hex()}.json"


@contextlib.contextmanager
def _record() -> Iterator[tuple[_Record, Path]]:
    RECORDS.mkdir(mode=0o755, exist_ok=True)
    lock = os.open(RECORDS, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path = _record_path()
        stored = json.loads(path.read_bytes()) if path.exists() else {}
        if stored.pop("version", RECORD_VERSION) > RECORD_VERSION:
            raise AenvError(f"cannot read {path}: another release of aenv wrote it; stop that release first")
        yield _Record(**stored), path
    finally:
        os.close(lock)


def _forwards() -> bool:
    return IP_FORWARD.read_text().strip() != "0"


def _closed_links(*, sandboxes_too: bool = False) -> set[str]:
    """Those that do not forward what they receive."""
    closed = set()
    for name in set(os.listdir(LINKS)) - {"all", "default", "lo"}:
        if sandboxes_too or not name.startswith(LINK_PREFIX):
            with contextlib.suppress(FileNotFoundError):
                if (LINKS / name / "forwarding").read_text().strip() == "0":
                    closed.add(name)
    return closed


def _switch(setting: Path, on: bool) -> None:
    try:
        setting.write_text(str(int(on)))
    except FileNotFoundError:
        pass  # the link has gone
    except OSError as error:
        raise AenvError(f"cannot set {setting} to {int(on)}: {error.strerror}") from None
