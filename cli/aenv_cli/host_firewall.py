"""Finding where the host's own firewall stops sandboxes' traffic, and what would let it through.

A chain stops it by its policy, or by a rule that refuses every packet, in itself or in a chain that it always
enters. Rules with conditions are the operator's choices, and are left to apply.
"""

import contextlib
import functools
import json
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from aenv_core.errors import AenvError
from aenv_core.tables import LINK_PREFIX

# For iptables' FORWARD chain.
EXCEPTIONS = (
    f"-i {LINK_PREFIX}+ -j ACCEPT",
    f"-o {LINK_PREFIX}+ -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
)
_NFT_EXCEPTIONS = {
    "forward": (
        f'iifname "{LINK_PREFIX}*" accept',
        f'oifname "{LINK_PREFIX}*" ct state established,related accept',
    ),
    "input": (f'iifname "{LINK_PREFIX}*" accept',),
}
_FIREWALLD_CURE = (
    f"`firewall-cmd --permanent --zone=trusted --change-interface={LINK_PREFIX}+ && firewall-cmd --reload`"
)
# A rule with no condition, as `iptables -S` or `nft list` prints it. The group is its verdict or its chain.
_UNCONDITIONAL = re.compile(
    r'(?:-m comment --comment (?:".*"|\S+) )?-[jg] (\S+)(?: --reject-with \S+)?'
    r'|(?:counter packets \d+ bytes \d+ |log |prefix "[^"]*" |level \w+ )*'
    r'(?:(accept|return|drop|reject)(?: with [a-z0-9 -]+?)?|(?:jump|goto) (\S+))(?: comment ".*")?'
)


def missing_exceptions() -> dict[str, list[str]]:
    """For each iptables that stops forwarded packets, the arguments of the commands that except sandboxes'.

    The exceptions go last before the refusal, so the operator's other rules still apply.
    """
    missing = {}
    for program in _iptables_programs():
        rules = _iptables_rules(program, "FORWARD")
        if (end := _iptables_refusal(program, "FORWARD")) is not None:
            absent = [rule for rule in EXCEPTIONS if rule not in rules[:end]]
            if absent:
                missing[program] = [f"-I FORWARD {end + 1} {rule}" for rule in absent]
    return missing


def refusals(hook: str) -> Iterator[str]:
    """Those that aenv does not mend itself, at the hook "forward" or "input". Each comes with its cure."""
    for program in _iptables_programs() if hook == "input" else ():
        end = _iptables_refusal(program, "INPUT")
        if end is not None and LINK_PREFIX not in "".join(_iptables_rules(program, "INPUT")[:end]):
            yield f"the INPUT chain of {program} refuses it; run `{program} -I INPUT {EXCEPTIONS[0]}`"
    for entry in (run_json("nft", "--json", "list", "chains") or {}).get("nftables", ()):
        chain = entry.get("chain", {})
        if chain.get("hook") != hook or chain["family"] not in ("ip", "inet"):
            continue
        table, name = f"{chain['family']} {chain['table']}", chain["name"]
        if chain["table"].startswith(LINK_PREFIX) or (
            (table, name) == ("ip filter", hook.upper()) and shutil.which("iptables")
        ):
            continue
        _, verdict = _first_verdict(name, functools.partial(_nft_rules, table))
        if verdict == "refuse" or (not verdict and chain.get("policy") == "drop"):
            commands = (f"`nft 'insert rule {table} {name} {rule}'`" for rule in _NFT_EXCEPTIONS[hook])
            if chain["table"] == "firewalld":
                yield f"firewalld refuses it; run {_FIREWALLD_CURE}"
            else:
                yield f"the nftables chain `{table} {name}` refuses it; run {' and '.join(commands)}"


def _first_verdict(chain: str, rules_of: Callable[[str], list[str]]) -> tuple[int, str]:
    """The index of the first rule that decides for every packet, and "accept", "refuse" or else ""."""
    rules = rules_of(chain)
    for index, rule in enumerate(rules):
        if found := _UNCONDITIONAL.fullmatch(rule):
            target = found[1] or found[2] or found[3]
            match "" if found[3] else target.lower():
                case "return":
                    break
                case "accept":
                    return index, "accept"
                case "drop" | "reject":
                    return index, "refuse"
            if verdict := _first_verdict(target, rules_of)[1]:
                return index, verdict
    return len(rules), ""


def _iptables_programs() -> list[str]:
    """The kernel has two iptables, and a packet must pass both."""
    programs = ["iptables-nft" if shutil.which("iptables-nft") else "iptables"]
    # Merely listing the legacy tables would load them.
    with contextlib.suppress(OSError):
        if "filter" in Path("/proc/thread-self/net/ip_tables_names").read_text().split():
            programs.append("iptables-legacy")
    return programs


def _iptables_refusal(program: str, chain: str) -> int | None:
    """How many rules come before it, or None if there is none."""
    index, verdict = _first_verdict(chain, functools.partial(_iptables_rules, program))
    drops = not verdict and f"-P {chain} DROP" in iptables(program, f"-S {chain}").splitlines()
    return index if drops or verdict == "refuse" else None


def _iptables_rules(program: str, chain: str) -> list[str]:
    lines = iptables(program, f"-S {chain}").splitlines()
    return [line.removeprefix(f"-A {chain} ") for line in lines if line.startswith("-A ")]


def _nft_rules(table: str, chain: str) -> list[str]:
    """A rule that names sandboxes' links counts as accepting: the operator has decided about them."""
    lines = run("nft", "list", "chain", *table.split(), chain).splitlines()
    return ["accept" if f'"{LINK_PREFIX}*"' in line else line.strip() for line in lines]


def iptables(program: str, arguments: str, *, check: bool = False) -> str:
    return run(program, "--wait", "10", *arguments.split(), check=check)


def run_json(*command: str, check: bool = False) -> Any:
    return json.loads(run(*command, check=check) or "null")


def run(*command: str, check: bool = False) -> str:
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
