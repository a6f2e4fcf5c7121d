"""The record of the commands that clients start in a sandbox.

What was asked for comes from the client, so no guest can change or hide it. The exit code and the output are
the guest's word, as the client got it. If the client leaves before the end, envd is asked for both later.
"""

import contextlib
import itertools
import shlex
from collections.abc import Iterable, Mapping, Sequence

from aenv_core.errors import AenvError
from aenv_core.v1.guest_pb2 import CommandEvent
from aenv_core.v1.history_pb2 import Command
from aenv_core.v1.nodelet_pb2 import History
from aenv_nodelet.envd import commands
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.sandboxes.outbox import Outbox

MAX_COMMAND_CHARACTERS = 128 << 10
MAX_NAME_CHARACTERS = 4096
MAX_ERROR_CHARACTERS = 500
TAIL_BYTES = 2 << 10
# A shorter value, such as "true" or "8080", is no secret, and would be found all over the output.
SHORTEST_SECRET = 6
# Kept before a tail, to tell whether it begins within a secret.
MARGIN_BYTES = 32
KEPT_BYTES = TAIL_BYTES + MARGIN_BYTES
# As many as envd remembers the ends of.
MAX_OPEN = 2048
ASKED_AT_ONCE = 128


class Recording:
    """One command, until its end is known."""

    def __init__(self, trajectory: "Trajectory", command: Command, variables: Mapping[str, str]) -> None:
        self.command = command
        self._trajectory = trajectory
        self._variables = variables
        self._tails = {"stdout": b"", "stderr": b""}
        # Whether its client's stream still passes through the node.
        self.followed = True

    def note(self, event: CommandEvent, guest: Guest | None) -> None:
        command = self.command
        if event.HasField("exit"):
            self.note_end(event.exit.code, event.exit.error)
        elif not event.HasField("pid"):
            self.note_output("stdout" if event.stdout else "stderr", event.stdout or event.stderr)
        elif guest and not command.pid:
            recipe = guest.record.below.recipe
            command.pid, command.user = event.pid, command.user or recipe.user or "root"
            command.cwd = command.cwd or recipe.workdir or "~"
            self.save()

    def note_output(self, stream: str, data: bytes) -> None:
        """Of a longer piece, the last KEPT_BYTES will do."""
        stream = "stderr" if stream == "stderr" else "stdout"
        self._tails[stream] = (self._tails[stream] + data[-KEPT_BYTES:])[-KEPT_BYTES:]

    def note_end(self, exit_code: int | None, error: str, nanoseconds: int = 0) -> None:
        if self not in self._trajectory.open:
            return
        command, now = self.command, self._trajectory.outbox.now()
        command.ended_at.FromNanoseconds(
            max(command.started_at.ToNanoseconds(), min(nanoseconds or now, now))
        )
        command.error = error[:MAX_ERROR_CHARACTERS]
        if exit_code is not None:
            command.exit_code = exit_code
        self.save()
        del self._trajectory.open[self]

    def note_left(self, cause: str) -> None:
        """The stream has ended before the command."""
        if self.followed and self.command.pid:
            self.followed = False
            self.save()
        elif self.followed:
            self.note_end(None, cause)

    def note_tails(self, tails: Mapping[str, bytes]) -> None:
        for stream, data in tails.items():
            if data:
                self._tails["stderr" if stream == "stderr" else "stdout"] = data[-KEPT_BYTES:]

    def save(self) -> None:
        command = self.command
        if self in self._trajectory.open:
            variables = [*self._variables.items(), *self._trajectory.variables.items()]
            command.stdout, command.stderr = (masked(it, variables) for it in self._tails.values())
            command.truncated = any(len(it) >= KEPT_BYTES for it in self._tails.values())
            self._trajectory.outbox.add(History.Item(sandbox_id=command.sandbox_id, command=command))


class Trajectory:
    def __init__(self, outbox: Outbox, sandbox_id: str, variables: Mapping[str, str]) -> None:
        self.outbox = outbox
        self.variables = dict(variables)
        self.sandbox_id = sandbox_id
        # Oldest first.
        self.open: dict[Recording, None] = {}

    def begin(self, asked: commands.Command, *, terminal: bool = False) -> Recording:
        command = Command(
            sandbox_id=self.sandbox_id,
            command=as_written(asked.argv)[:MAX_COMMAND_CHARACTERS],
            user=asked.user[:MAX_NAME_CHARACTERS],
            cwd=asked.cwd[:MAX_NAME_CHARACTERS],
            terminal=terminal,
        )
        command.started_at.FromNanoseconds(self.outbox.now())
        recording = Recording(self, command, asked.env)
        if self.outbox.takes_commands:
            self.open[recording] = None
        if len(self.open) > MAX_OPEN:
            del self.open[next(iter(self.open))]
        return recording

    async def catch_up(self, guest: Guest, *, look: bool = False) -> None:
        """Asks envd how the commands that no client follows are doing. One of an older release cannot say.

        With `look`, the output of those that still run is recorded too.
        """
        waiting = iter([it for it in self.open if not it.followed])
        with contextlib.suppress(AenvError):
            while some := {it.command.pid: it for it in itertools.islice(waiting, ASKED_AT_ONCE)}:
                async with guest.asking() as envd:
                    outcomes = await envd.outcomes(some, KEPT_BYTES)
                for outcome in outcomes:
                    if not guest.fault() and (recording := some.get(outcome.pid)):
                        recording.note_tails(outcome.tails)
                        if outcome.ended_ns or outcome.forgotten:
                            error = (
                                "envd no longer knows how it ended" if outcome.forgotten else outcome.error
                            )
                            recording.note_end(outcome.exit_code, error, outcome.ended_ns)
        for recording in list(self.open) if look else ():
            recording.save()

    def close(self, cause: str) -> None:
        """The guest's processes are gone."""
        for recording in list(self.open):
            recording.note_end(None, cause)


def as_written(argv: Sequence[str]) -> str:
    """The SDKs hand their user's command to a shell."""
    if len(argv) >= 3 and argv[0].endswith("sh") and list(argv[1:-1]) in (["-c"], ["-lc"], ["-l", "-c"]):
        return argv[-1]
    return shlex.join(argv)


def masked(tail: bytes, variables: Iterable[tuple[str, str]]) -> str:
    """With ${NAME} in place of each value. A full tail may begin anywhere, so it loses its margin."""
    if not tail:
        return ""
    spans, done = [], MARGIN_BYTES if len(tail) >= KEPT_BYTES else 0
    for name, text in variables:
        if len(value := text.encode()) >= SHORTEST_SECRET:
            if done and (at := value.find(tail[:MARGIN_BYTES])) >= 0:
                spans.append((0, len(value) - at, name))
            at = -1
            while (at := tail.find(value, at + 1)) >= 0:
                spans.append((at, at + len(value), name))
    parts = []
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            parts += [tail[done:start], b"${%s}" % name[:64].encode()]
            done = end
    return b"".join([*parts, tail[done:]]).decode(errors="replace")
