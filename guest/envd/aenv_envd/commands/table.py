"""All commands that run or are remembered, and the memory that their records share."""

import itertools
from binascii import b2a_base64
from collections.abc import Callable, Iterator

from aenv_envd import journal, limits
from aenv_envd.commands.command import Command
from aenv_envd.commands.output import Record
from aenv_envd.commands.spawn import Child
from aenv_envd.errors import INVALID, NOT_FOUND, Refusal
from aenv_envd.system.usage import Usage
from aenv_envd.web.message import Message

# Above any pid that the kernel gives.
_FIRST_STAND_IN_PID = 2**22 + 1


class CommandTable:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        # By pid, oldest first. A command is in one of the three, and `running` has it until its end event.
        self.running: dict[int, Command] = {}
        self._unclaimed: dict[int, Command] = {}
        self._claimed: dict[int, Command] = {}
        self._stand_in_pids = itertools.count(_FIRST_STAND_IN_PID)
        self._growth = 0
        # Is told of each command once its record is whole.
        self.on_end: Callable[[Command], None] = lambda _: None

    def _all(self) -> Iterator[Command]:
        for commands in (self.running, self._unclaimed, self._claimed):
            yield from reversed(commands.values())

    def memory_kills(self) -> int:
        return self._usage.memory_kills()

    def add(
        self,
        child: Child,
        config: dict[str, object],
        tag: str,
        memory_kills: int,
        record: Record | None = None,
    ) -> Command:
        # The kernel uses pids again.
        self._unclaimed.pop(child.pid, None)
        self._claimed.pop(child.pid, None)
        command = self.running[child.pid] = Command(
            child, config, tag, memory_kills, record or Record(), self._grown, self._ended
        )
        return command

    def add_failure(self, tag: str, stream: str, complaint: str, exit_code: int) -> Command:
        """A program that could not be run ends as it would under a shell."""
        child = Child()
        child.pid = next(self._stand_in_pids)
        command = self.add(child, {}, tag, 0)
        command.output.add(stream, complaint.encode(errors="replace"))
        command.on_exit(exit_code << 8, 0)
        return command

    def find(self, selector: Message, *, ended_too: bool = False) -> Command:
        if "pid" in selector:
            pid = selector.number("pid")
            command = self._with_pid(pid)
            name = f"pid {pid}"
        elif tag := selector.text("tag"):
            command = next((command for command in self._all() if command.tag == tag), None)
            name = f"tag {tag!r}"
        else:
            raise Refusal(INVALID, "the request names no process, by pid or by tag")
        if not command or (command.exited.is_set() and not ended_too):
            raise Refusal(NOT_FOUND, f"process with {name} not found")
        return command

    def outcome(self, pid: int, tail_bytes: int) -> dict[str, object]:
        """For the node's record. It counts as no delivery, so a client still gets all the output."""
        if not (command := self._with_pid(pid)):
            return {"pid": pid, "forgotten": True}
        tails, end = command.output.record.tails(tail_bytes), command.end or {}
        return {
            "pid": pid,
            "tails": {stream: b2a_base64(data, newline=False).decode() for stream, data in tails.items()},
            "ended_ns": command.ended_ns,
            "exit_code": end.get("exitCode"),
            "error": end.get("error", ""),
        }

    def _with_pid(self, pid: int) -> Command | None:
        return self.running.get(pid) or self._unclaimed.get(pid) or self._claimed.get(pid)

    def on_exit(self, pid: int, status: int) -> None:
        if (command := self.running.get(pid)) and not command.exited.is_set():
            command.on_exit(status, self.memory_kills() if status else 0)

    def _ended(self, command: Command) -> None:
        assert command.end
        journal.log("info", f"process {command.pid} ended: {command.end.get('error', command.end['status'])}")
        if self.running.get(command.pid) is command:
            _keep(self._unclaimed, self.running.pop(command.pid), limits.UNCLAIMED_ENDS)
        self.on_end(command)

    def mark_end_delivered(self, command: Command) -> None:
        command.end_delivered = True
        if self._unclaimed.get(command.pid) is command:
            _keep(self._claimed, self._unclaimed.pop(command.pid), limits.CLAIMED_ENDS)

    def _grown(self, size: int) -> None:
        """After each MiB of output, cuts the largest records until the next MiB will fit."""
        self._growth += size
        if self._growth < limits.MIB:
            return
        self._growth = 0
        size = limits.RECORD_BYTES
        outputs = [command.output for command in self._all()]
        while (
            size > limits.KIB
            and sum(o.record.memory for o in outputs) > limits.ALL_RECORDS_BYTES - limits.MIB
        ):
            size = size * 3 // 4
            for output in outputs:
                if output.record.memory > size:
                    output.trim(size)


def _keep(commands: dict[int, Command], command: Command, most: int) -> None:
    commands[command.pid] = command
    if len(commands) > most:
        # A surviving child's pipe may keep the object alive.
        commands.pop(next(iter(commands))).output.trim(0)
