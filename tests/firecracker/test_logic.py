"""The parts that need no microVM."""

import asyncio
import contextlib
import os
import random
import subprocess

import pytest

from aenv_cli.setup import guest_kernel
from aenv_core.errors import AenvError, Corrupt
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_nodelet.envd.control import Memory
from aenv_nodelet.runtimes.firecracker import balloon, endings, saved_state, working_set
from aenv_nodelet.runtimes.firecracker.api import Api, VmmGone
from aenv_nodelet.runtimes.firecracker.devices import Rates
from aenv_nodelet.runtimes.firecracker.endings import KEPT_BYTES, LogTail
from tests.rig import layout

pytestmark = pytest.mark.smoke

MIB = 1 << 20


@contextlib.asynccontextmanager
async def fake_vmm(folder):
    """Yields a client, and the fake's end of its connection."""
    connections = asyncio.Queue()
    async with await asyncio.start_unix_server(lambda *ends: connections.put_nowait(ends), folder / "s"):
        api = await Api.connect(folder / "s")
        reader, writer = await connections.get()
        yield api, reader, writer
        api.close()
        writer.close()


def reply(status, body):
    return b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


async def test_a_cancelled_request_keeps_its_place_and_its_reply(tmp_path):
    async with fake_vmm(tmp_path) as (api, reader, writer):
        abandoned = asyncio.create_task(api.call("GET", "/first"))
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"GET /first")
        abandoned.cancel()
        second = asyncio.create_task(api.call("GET", "/second"))
        await reader.readuntil(b"\r\n\r\n")

        writer.write(reply(400, b'{"fault_message": "first"}') + reply(200, b'"second"'))

        assert await second == "second"


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (reply(400, b'{"fault_message": "no room"}'), AenvError, "refused GET /: no room"),
        (reply(200, b"{"), AenvError, "not JSON"),
        (reply(200, bytes(1 << 20)), VmmGone, "exited"),
        (b"gibberish", VmmGone, "exited"),
    ],
    ids=["refusal", "not JSON", "endless", "not HTTP"],
)
async def test_a_bad_reply_is_an_error(tmp_path, answer, error, words):
    async with fake_vmm(tmp_path) as (api, reader, writer):
        call = asyncio.create_task(api.call("GET", "/"))
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)

        with pytest.raises(error, match=words):
            await call


async def test_a_log_is_bounded_free_of_control_characters_and_kept_for_the_next_nodelet(tmp_path):
    first = LogTail(tmp_path / "console.pipe")
    vmm = os.dup(first.fd)
    os.write(vmm, b"x" * 40000 + b"\x1b]0;title\x07 before\r\n")
    first.close()
    os.write(vmm, b"between \xff\n")

    with contextlib.closing(LogTail(tmp_path / "console.pipe")) as second:
        text = second.text()
    os.close(vmm)

    assert text.endswith("x]0;title before\nbetween \ufffd\n")
    assert len(text) <= KEPT_BYTES


def claims(total, free, available):
    return Memory(total=total * MIB, free=free * MIB, available=available * MIB)


def test_the_balloon_takes_what_was_freed_and_leaves_what_is_in_use():
    swept = balloon.Swept(private=6 * MIB, used=60 * MIB)
    holding, freed = claims(480, 292, 312), claims(480, 420, 440)

    assert balloon.inflation(holding, 134 * MIB, swept, squeeze=False) == 0
    assert 128 <= balloon.inflation(freed, 134 * MIB, swept, squeeze=False) < 420
    assert balloon.inflation(freed, 134 * MIB, balloon.Swept(134 * MIB, 60 * MIB), squeeze=False) == 0


@pytest.mark.parametrize(
    ("cache", "new", "reclaiming", "wanted"),
    [
        (60, 60, False, False),
        (100, 70, False, True),
        (900, 200, False, False),
        (900, 40, True, True),
        (900, 20, True, False),
    ],
)
def test_cold_cache_is_dropped_only_while_much_of_it_is_the_guests_own(cache, new, reclaiming, wanted):
    guest = Memory(
        total=0, free=0, available=0, cache=cache * MIB, new_cache=new * MIB, reclaiming=reclaiming
    )

    assert balloon.should_reclaim(guest) == wanted


def test_whatever_a_guest_claims_the_balloon_leaves_it_a_reserve():
    rng = random.Random(1)
    for _ in range(2000):
        total, free, available, private, used, earlier = (rng.randrange(2048) for _ in range(6))
        swept, squeeze = rng.choice([None, balloon.Swept(earlier * MIB, used * MIB)]), rng.random() < 0.5

        mib = balloon.inflation(claims(total, free, available), private * MIB, swept, squeeze=squeeze)

        assert mib == 0 or 0 < mib <= min(total, available if squeeze else free) - 16


def test_a_condensed_working_set_is_ordered_bounded_and_loses_nothing_below_the_bound():
    rng = random.Random(2)
    for _ in range(100):
        longest = rng.choice([8, 2000])
        runs = [(rng.randrange(longest * 40), rng.randrange(1, longest)) for _ in range(rng.randrange(30))]

        condensed = working_set.condense(runs)

        pages = [page for first, length in condensed for page in range(first, first + length)]
        wanted = {page for first, length in runs for page in range(first, first + length)}
        assert pages == sorted(set(pages))
        assert len(pages) <= working_set.MAX_PAGES
        assert len(pages) == working_set.MAX_PAGES or wanted <= set(pages)
        assert len(set(pages) - wanted) <= working_set.GAP_PAGES * len(runs)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("vmstate", b"sta", "state file is damaged"),
        ("vmstate", None, "lacks its file vmstate"),
        ("microvm.json", b"{", "damaged, or from a newer"),
        ("microvm.json", b'{"format_version": 2}', "damaged, or from a newer"),
    ],
)
def test_a_damaged_saved_state_is_named(tmp_path, name, content, cause):
    rates = Rates(disk_bytes=0, disk_operations=0, network_bytes=0)
    saved_state.write(tmp_path, b"state", saved_state.Description(rates=rates))
    assert saved_state.read(tmp_path)[0] == b"state"

    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_bytes(content)

    with pytest.raises(Corrupt, match=cause):
        saved_state.read(tmp_path)


def test_an_old_panic_on_the_console_does_not_hide_a_fault_of_the_host():
    console = "[ 1.0] Kernel panic - not syncing: said the guest\n"

    assert endings.explain(-9, 0, console, "").reason == pb.END_REASON_NODE_FAULT
    assert endings.explain(148, 0, "", "a bad syscall\n").detail.endswith("status 148: a bad syscall")
    assert endings.explain(None, 0, "", "").reason == pb.END_REASON_NODE_FAULT


@pytest.mark.parametrize(
    ("status", "log", "reason"),
    [
        (1, "Unexpected exit reason on vcpu run", pb.END_REASON_GUEST_CRASHED),
        (-6, "panicked at virtio/queue.rs", pb.END_REASON_GUEST_CRASHED),
        (1, "Failure during vcpu run: Bad address (os error 14)", pb.END_REASON_NODE_FAULT),
        (-6, "memory allocation of 4096 bytes failed", pb.END_REASON_NODE_FAULT),
        (149, "Shutting down VM after intercepting signal 7", pb.END_REASON_NODE_FAULT),
        (-15, "", pb.END_REASON_NODE_FAULT),
    ],
)
def test_a_vmm_that_trips_over_its_guest_is_told_from_one_that_the_host_fails(status, log, reason):
    assert endings.explain(status, 0, "", log).reason == reason


def test_the_initramfs_is_an_archive_with_each_module_after_those_it_needs():
    archive = guest_kernel.initramfs(layout.DEBIAN)

    listing = subprocess.run(
        [layout.DEBIAN / "usr/bin/busybox", "cpio", "-t"], input=archive, capture_output=True
    )

    modules = [name.partition("-")[2] for name in listing.stdout.decode().split() if name.endswith(".ko")]
    assert modules.index("failover.ko") < modules.index("net_failover.ko") < modules.index("virtio_net.ko")
    assert "init" in listing.stdout.decode().split()


@pytest.mark.parametrize("kept", [0, 100, 1 << 20])
def test_a_kernel_that_is_cut_short_is_refused(tmp_path, kept):
    (tmp_path / "vmlinuz").write_bytes(next(layout.DEBIAN.glob("boot/vmlinuz-*")).read_bytes()[:kept])

    with pytest.raises(Corrupt, match="not a whole kernel"):
        guest_kernel.unpack_kernel(tmp_path / "vmlinuz")
