import base64
import random
import re

import pytest
from e2b import CommandExitException, NotFoundException

from aenv_envd import limits
from aenv_envd.commands.output import Record
from tests.envd.wire import Stream, shell
from tests.framework.waiting import until

NOTICE = re.compile(r"\[aenv: (\d+) bytes of output were dropped here\]\n")


def unwatched(guest, sandbox, script):
    """Runs `script` to its end with no client attached, and returns its pid."""
    with Stream(guest, "Start", shell(f"read go; {script}")) as stream:
        pid = stream.pid()
    sandbox.commands.send_stdin(pid, "\n")
    wait_for_end(guest, pid)
    return pid


def wait_for_end(guest, pid):
    until(lambda: pid not in guest.processes(), "the command has ended")


def text(event):
    return base64.b64decode(event["data"]["stdout"]).decode()


def test_output_and_exit_code_wait_for_a_client_that_comes_back(guest, sandbox):
    pid = unwatched(guest, sandbox, "echo hi; echo ho >&2; exit 7")
    for _ in range(limits.CLAIMED_ENDS + 5):
        sandbox.commands.run("true", shell=["sh", "-c"])
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.connect(pid).wait()
    assert (raised.value.stdout, raised.value.stderr, raised.value.exit_code) == ("hi\n", "ho\n", 7)


def test_what_was_received_is_not_sent_again(guest, sandbox):
    with Stream(guest, "Start", shell("echo one; read go; echo two")) as stream:
        pid = stream.pid()
        assert text(stream.next()) == "one\n"
    sandbox.commands.send_stdin(pid, "\n")
    assert sandbox.commands.connect(pid).wait().stdout == "two\n"


def test_a_command_that_was_delivered_to_its_end_is_replayed_whole(sandbox):
    command = sandbox.commands.run("echo hi", background=True)
    command.wait()
    # The acknowledgement of the end may still be on its way.
    until(lambda: sandbox.commands.connect(command.pid).wait().stdout == "hi\n", "it is replayed")


def test_an_unknown_pid_is_not_found(sandbox):
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


def test_output_written_to_a_dead_connection_is_replayed(boot):
    guest = boot().init()
    script = "echo one; until [ -e /tmp/go ]; do sleep 0.02; done; echo two; exit 7"
    with Stream(guest, "Start", shell(script)) as stream:
        pid = stream.pid()
        assert text(stream.next()) == "one\n"
        until(lambda: not guest.unacknowledged_bytes(), "the first line is acknowledged")
        with guest.unplugged():
            (guest.root / "tmp/go").touch()
            wait_for_end(guest, pid)
            until(guest.unacknowledged_bytes, "envd has written to the dead connection")
            guest.init(restored=True)
    with Stream(guest, "Connect", {"process": {"pid": pid}}) as stream:
        stream.pid()
        output, event = stream.rest()
    assert (output, event["end"]["exitCode"]) == (b"two\n", 7)


def test_a_listener_caught_in_a_snapshot_blocks_nobody(boot):
    guest = boot().init()
    sandbox = guest.sandbox()
    with Stream(guest, "Start", shell("exec yes")) as first:
        pid = first.pid()
    for _ in range(5):
        with Stream(guest, "Connect", {"process": {"pid": pid}}) as stream:
            stream.pid()
            assert all("data" in stream.next() for _ in range(100))
            guest.init(restored=True)
            with pytest.raises(ConnectionResetError):
                stream.rest()
    assert sandbox.commands.kill(pid)


def test_a_listener_that_reads_nothing_does_not_starve_another(guest, sandbox):
    with Stream(guest, "Start", shell("read go; head -c 20000000 /dev/zero")) as stalled:
        pid = stalled.pid()
        reader = sandbox.commands.connect(pid)
        reader.send_stdin("\n")
        assert len(reader.wait().stdout) == 20_000_000
        output = stalled.rest()[0].decode()
    assert output.count("\0") + sum(map(int, NOTICE.findall(output))) == 20_000_000


def test_output_beyond_the_bound_is_cut_and_says_so(guest, sandbox):
    whole = "".join(f"{n}\n" for n in range(1, 500_001))
    result = sandbox.commands.connect(unwatched(guest, sandbox, "seq 500000; echo last >&2")).wait()
    notice = NOTICE.match(result.stdout)
    assert int(notice[1]) == len(whole) + len("last\n") - limits.RECORD_BYTES
    assert result.stdout[notice.end() :] == whole[int(notice[1]) :]
    assert result.stderr == "last\n"


def test_all_records_together_are_bounded_and_the_small_ones_stay_whole(guest, sandbox):
    small = unwatched(guest, sandbox, "echo precious")
    before = guest.peak_mib()
    for _ in range(48):
        unwatched(guest, sandbox, "head -c 1100000 /dev/zero")
    assert guest.peak_mib() < before + 1.5 * limits.ALL_RECORDS_BYTES / limits.MIB
    assert sandbox.commands.connect(small).wait().stdout == "precious\n"


@pytest.mark.parametrize("seed", range(20))
def test_a_record_agrees_with_a_plain_list(seed):
    chance = random.Random(seed)
    record, model = Record(), []
    for _ in range(60):
        name, data = chance.choice(["stdout", "stderr"]), chance.randbytes(chance.choice([1, 7, 300]))
        record.append(name, data)
        model += [(name, byte) for byte in data]
        size, keep_from = chance.randrange(5000), chance.randint(record.start, record.end)
        record.trim(size, keep_from)
        assert record.start == keep_from or (record.start < keep_from and record.memory <= 2 * size)
        offset = chance.randint(0, record.end)
        assert set(record.dropped_streams(offset)) == {name for name, _ in model[offset : record.start]}
        first = offset = max(offset, record.start)
        replayed = []
        while offset < record.end:
            name, data = record.read(offset)
            replayed += [(name, byte) for byte in data]
            offset += len(data)
        assert replayed == model[first:]
