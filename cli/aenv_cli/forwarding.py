"""The host settings that sandboxes' outbound traffic needs beyond the nodelet's own table.

That is IP forwarding, and an exception where iptables drops forwarded packets, as Docker makes it do.
All clusters on a host share these, so one record lists what was changed and which clusters rely on it, and
the last to go puts it back. The record is under /run: a reboot forgets it along with the changes.
"""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.files import write_atomically
from aenv_core.tables import LINK_PREFIX

RECORDS = Path("/run/aenv-forwarding")
RECORD_VERSION = 1
IP_FORWARD = Path("/proc/sys/net/ipv4/ip_forward")
SO_NETNS_COOKIE = 71

# They go last in FORWARD, so they replace only its policy, and the operator's own rules still apply.
_EXCEPTIONS = (
    f"FORWARD -i {LINK_PREFIX}+ -j ACCEPT",
    f"FORWARD -o {LINK_PREFIX}+ -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
)


@dataclass
class _Record:
    version: int = RECORD_VERSION
    homes: list[str] = field(default_factory=list)
    # The host's links when forwarding was turned on; None if it was on already.
    links: list[str] | None = None
    # Each is a program and the rule that it added.
    rules: list[list[str]] = field(default_factory=list)

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self)).encode())


def enable(settings: Settings) -> list[str]:
    """Returns a sentence for each change. Each is recorded first, so `undo` finds it after a crash."""
    changes = []
    with _record() as (record, path):
        record.homes = sorted({*record.homes, str(settings.home)})
        record.save(path)
        if not _forwards():
            record.links = _links()
            record.save(path)
            _set_forwarding(True)
            changes.append(
                "Turned on IP forwarding (net.ipv4.ip_forward), so that sandboxes can connect out."
            )
        for program, missing in _missing_exceptions().items():
            for rule in missing:
                if [program, rule] not in record.rules:
                    record.rules.append([program, rule])
                    record.save(path)
                _iptables(program, "-A", rule, check=True)
            changes.append(
                f"Let sandboxes' traffic through the FORWARD chain of {program}, which drops the rest."
            )
    return changes


def undo(settings: Settings) -> None:
    """Removes what `enable` added, unless another cluster or a sandbox still needs it."""
    if not _record_path().exists():
        return
    with _record() as (record, path):
        record.homes = [home for home in record.homes if home != str(settings.home)]
        links = _links()
        if record.homes or any(link.startswith(LINK_PREFIX) for link in links):
            record.save(path)
            return
        for program, rule in record.rules:
            _iptables(program, "-D", rule)
        # A link that has come since, such as Docker's bridge, may rely on forwarding having been on.
        if record.links is not None and set(links) <= set(record.links):
            _set_forwarding(False)
        path.unlink(missing_ok=True)


def problems(settings: Settings) -> list[str]:
    """Why sandboxes could not connect out as the host is now, each with its cure. Changes nothing."""
    found = []
    if not _forwards():
        found.append("IP forwarding is off; `aenv up` turns it on, as does `sysctl -w net.ipv4.ip_forward=1`")
    for program, missing in _missing_exceptions().items():
        cure = " and ".join(f"`{program} -A {rule}`" for rule in missing)
        found.append(f"{program} drops forwarded traffic; `aenv up` adds an exception, as does {cure}")
    for chain in _dropping_chains():
        found.append(
            f"the nftables chain `{chain}` drops forwarded traffic; add to it "
            f'`iifname "{LINK_PREFIX}*" accept` and '
            f'`oifname "{LINK_PREFIX}*" ct state established,related accept`'
        )
    for route in _json("ip", "-json", "-4", "route") or ():
        if route["dst"] != "default" and not route.get("dev", "").startswith(LINK_PREFIX):
            block = IPv4Network(route["dst"])
            # A VPN's two halves of the default route overlap everything.
            if block.prefixlen >= 8 and block.overlaps(settings.network.pool):
                found.append(
                    f"network.pool ({settings.network.pool}) overlaps the host's route to {block}; "
                    "set it to a range that is not in use"
                )
    return found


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
        if stored.get("version", RECORD_VERSION) != RECORD_VERSION:
            raise AenvError(f"cannot read {path}: another release of aenv wrote it; stop that release first")
        yield _Record(**stored), path
    finally:
        os.close(lock)


def _forwards() -> bool:
    return IP_FORWARD.read_text().strip() != "0"


def _set_forwarding(on: bool) -> None:
    try:
        IP_FORWARD.write_text(str(int(on)))
    except OSError as error:
        raise AenvError(f"cannot set net.ipv4.ip_forward to {int(on)}: {error.strerror}") from None


def _links() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _missing_exceptions() -> dict[str, list[str]]:
    """By program: the kernel has two iptables, and a packet must pass both."""
    programs = ["iptables-nft" if shutil.which("iptables-nft") else "iptables"]
    # Merely listing the legacy tables would load them.
    with contextlib.suppress(OSError):
        if "filter" in Path("/proc/thread-self/net/ip_tables_names").read_text().split():
            programs.append("iptables-legacy")
    missing = {}
    for program in programs:
        lines = _iptables(program, "-S", "FORWARD").splitlines()
        absent = [rule for rule in _EXCEPTIONS if f"-A {rule}" not in lines]
        if "-P FORWARD DROP" in lines and absent:
            missing[program] = absent
    return missing


def _dropping_chains() -> list[str]:
    """Those that iptables does not manage, and that make no mention of sandboxes' links."""
    found = []
    for entry in (_json("nft", "--json", "list", "chains") or {}).get("nftables", ()):
        chain = entry.get("chain", {})
        if (chain.get("hook"), chain.get("policy")) == ("forward", "drop") and chain["family"] in (
            "ip",
            "inet",
        ):
            place = (chain["family"], chain["table"], chain["name"])
            managed = place == ("ip", "filter", "FORWARD") and shutil.which("iptables")
            if not managed and LINK_PREFIX not in _run("nft", "list", "chain", *place):
                found.append(" ".join(place))
    return found


def _iptables(program: str, verb: str, rule: str, *, check: bool = False) -> str:
    return _run(program, "--wait", "10", verb, *rule.split(), check=check)


def _json(*command: str) -> Any:
    return json.loads(_run(*command) or "null")


def _run(*command: str, check: bool = False) -> str:
    """Without `check`, a program that is missing or fails has said nothing."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
        if not done.returncode:
            return done.stdout
        reason = done.stderr.strip()
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    if check:
        raise AenvError(f"cannot run `{' '.join(command)}`: {reason}")
    return ""
