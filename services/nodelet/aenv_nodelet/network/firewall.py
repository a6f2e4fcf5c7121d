"""Keeping one slot's rules in step with its policy, and with what its guest has looked up.

A domain opens the addresses that the node's name server gave for it. They stay open past the answer's time
to live, as programs keep addresses far longer, until the policy drops the domain or newer ones push them out.
Answers are remembered under any policy, so narrowing it to a domain in use interrupts nothing.
On such an address, the inspector checks the names that connections ask for.
"""

import asyncio
import functools
import hashlib
from collections.abc import Iterable
from ipaddress import IPv4Address
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from aenv_core.egress import Egress, Span, compile_policy, covers
from aenv_core.files import write_atomically
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.linux.threads import Workers
from aenv_nodelet.network import plumbing, rules
from aenv_nodelet.network.inspector import Inspector, Policy, Turns
from aenv_nodelet.network.nftables import Nftables

# Pairs of a name and an address, for each sandbox and from one answer.
MAX_ANSWERS = 1024
MAX_ANSWERS_AT_ONCE = 128

# Beside the record.
FLOWS = "flows.jsonl"

Answer = tuple[str, int]


@functools.lru_cache(32)
def compiled(policy: bytes, closed: tuple[Span, ...]) -> Egress:
    """Cached, since a fork's children and most other sandboxes share a policy."""
    return compile_policy(EgressPolicy.FromString(policy), closed)


class Record(BaseModel):
    """What the next nodelet needs of a slot."""

    version: Literal[1] = 1
    admissions: list[str] = []
    # A digest of the rules that the kernel has, once the slot has its route too. Empty if that is not known.
    loaded: str = ""

    def write(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json().encode())

    @classmethod
    def read(cls, path: Path) -> "Record | None":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None


class Firewall:
    def __init__(
        self,
        namespace: Path,
        record: Path,
        closed: tuple[Span, ...],
        nftables: Nftables,
        workers: Workers,
        turns: Turns,
        adopted: Record | None,
    ) -> None:
        """`adopted` is what the record held, or None for a slot that has just been built."""
        self._namespace = namespace
        self._record = record
        self._closed = closed
        self._nftables = nftables
        self._workers = workers
        self._turns = turns
        self._inspector: Inspector | None = None
        self._saved = adopted or Record()
        self._egress: Egress | None = None
        # Oldest first, each with whether the policy allows its name.
        self._answers: dict[Answer, bool] = dict.fromkeys(self._parse(self._saved.admissions), True)
        self._recorded = set(self._answers)
        # What the kernel has; None where that is unknown. A new slot has the default policy, and no route.
        self._loaded = compiled(b"", closed) if adopted is None else None
        self._admitted: set[int] = set()
        self._routed = False
        # Makes changes reach the kernel in the order in which they were decided.
        self._turn = asyncio.Lock()

    @property
    def admissions(self) -> list[str]:
        return [f"{name}={IPv4Address(address)}" for (name, address), kept in self._answers.items() if kept]

    @property
    def checks_names(self) -> bool:
        return self._egress is not None and self._egress.checks_names

    def may_resolve(self, name: str) -> bool:
        return self._egress is not None and (self._egress.resolves_any_name or self._egress.allows_name(name))

    async def set_policy(self, policy: EgressPolicy, admissions: Iterable[str]) -> None:
        egress = compiled(policy.SerializeToString(), self._closed)
        async with self._turn:
            known = [*self._parse(admissions), *self._answers][-MAX_ANSWERS:]
            answers = {(name, address): egress.allows_name(name) for name, address in known}
            admitted = _allowed_addresses(answers)
            if self._loaded is None and self._saved.loaded == _digest(egress, admitted):
                self._loaded, self._admitted, self._routed = egress, admitted, True
            if self._loaded is None or _digest(egress, admitted) != _digest(self._loaded, self._admitted):
                if egress.checks_names and not self._inspector:
                    await self._workers.run(plumbing.add_queue, self._namespace)
                await self._load(egress, admitted, rules.replace_policy(egress, admitted))
            self._egress, self._answers = egress, answers
            self._inspect(egress)
            if not self._routed:
                await self._workers.run(plumbing.open_route, self._namespace)
                self._routed = True
            self._save()

    async def learn(self, name: str, addresses: list[int]) -> None:
        """Notes an answer, and opens its addresses if the policy allows the name."""
        fresh = [(name, a) for a in addresses[:MAX_ANSWERS_AT_ONCE] if not covers(self._closed, a)]
        if not fresh:
            return
        async with self._turn:
            allowed = self._egress is not None and self._egress.allows_name(name)
            for answer in fresh:
                self._answers.pop(answer, None)
                self._answers[answer] = allowed
            while len(self._answers) > MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
            if self._egress and allowed and not self._recorded.issuperset(fresh):
                egress, admitted = self._egress, _allowed_addresses(self._answers)
                if self._loaded is None:
                    await self._load(egress, admitted, rules.replace_policy(egress, admitted))
                elif admitted != self._admitted:
                    await self._load(egress, admitted, rules.readmit(self._admitted, admitted))
                self._save()

    async def close(self) -> None:
        """Leaves the rules as they are."""
        async with self._turn:
            if self._inspector:
                await self._inspector.close()

    def _inspect(self, egress: Egress) -> None:
        if self._inspector or egress.checks_names:
            policy = Policy(rules.policy_mark(egress), egress.allows_name, self._names_at)
            flows = self._record.with_name(FLOWS)
            self._inspector = self._inspector or Inspector(self._namespace, flows, self._turns, policy)
            self._inspector.policy = policy

    def _names_at(self, address: int) -> list[str]:
        return [name for name, answer in self._answers if answer == address]

    async def _load(self, egress: Egress, admitted: set[int], script: str) -> None:
        # If the caller is cancelled meanwhile, the script may have run or not.
        self._loaded = None
        self._write(Record(admissions=self._saved.admissions))
        await self._workers.run(plumbing.apply_rules, self._namespace, self._nftables, script)
        self._loaded, self._admitted = egress, admitted

    def _save(self) -> None:
        loaded = _digest(self._loaded, self._admitted) if self._loaded and self._routed else ""
        self._write(Record(admissions=self.admissions, loaded=loaded))
        self._recorded = {answer for answer, kept in self._answers.items() if kept}

    def _write(self, record: Record) -> None:
        if record != self._saved:
            record.write(self._record)
            self._saved = record

    def _parse(self, admissions: Iterable[str]) -> list[Answer]:
        """They may come from a node that opens other private ranges than this one."""
        pairs = (admission.rpartition("=") for admission in admissions)
        answers = ((name, int(IPv4Address(address))) for name, _, address in pairs)
        return [(name, address) for name, address in answers if not covers(self._closed, address)]


def _digest(egress: Egress, admitted: set[int]) -> str:
    domains = sorted(egress.domains) if egress.checks_names else []
    return hashlib.sha256(repr((egress.open, domains, sorted(admitted))).encode()).hexdigest()


def _allowed_addresses(answers: dict[Answer, bool]) -> set[int]:
    return {address for (_, address), allowed in answers.items() if allowed}
