import contextlib
from pathlib import Path

import pytest
from e2b import RateLimitException

from aenv_envd import limits
from tests.envd.wire import Stream
from tests.framework.waiting import eventually, until


def events(watcher):
    return [(event.type.value, event.name) for event in watcher.get_new_events()]


def kernel_watches(guest):
    total = 0
    for path in Path(f"/proc/{guest.pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += path.read_text().count("inotify wd:")
    return total


def test_a_watcher_reports_each_kind_of_change(guest, sandbox, folder):
    watcher = sandbox.files.watch_dir(folder)
    sandbox.commands.run("echo x > a; chmod +x a; mv a b; rm b; mkdir d; touch d/unseen", cwd=folder)
    kinds = ["create", "write", "chmod", "rename", "create", "remove", "create"]
    assert events(watcher) == list(zip(kinds, "aaaabbd", strict=True))
    assert events(watcher) == []
    watcher.stop()
    assert kernel_watches(guest) == 0


def test_a_recursive_watcher_follows_folders_as_they_come_move_and_leave(guest, sandbox, folder):
    sandbox.files.make_dir(f"{folder}/in/old")
    watcher = sandbox.files.watch_dir(f"{folder}/in", recursive=True)
    neighbour = sandbox.files.watch_dir(f"{folder}/in/old")
    neighbour.stop()
    sandbox.files.write(f"{folder}/in/a/b/file", "x")
    sandbox.files.write(f"{folder}/in/old/file", "x")
    assert {name for kind, name in events(watcher) if kind == "create"} == {
        "a",
        "a/b",
        "a/b/file",
        "old/file",
    }
    sandbox.commands.run("mv in/a in/z; mv in/old out", cwd=folder)
    assert events(watcher) == [("rename", "a"), ("create", "z"), ("rename", "old")]
    sandbox.commands.run("rm in/z/b/file out/file", cwd=folder)
    assert events(watcher) == [("remove", "z/b/file")]
    watcher.stop()
    assert kernel_watches(guest) == 0


async def test_a_streaming_watcher_gives_entries_and_ends_with_its_client(guest, folder):
    files, seen = guest.async_sandbox().files, []
    watcher = await files.watch_dir(folder, seen.append, include_entry=True)
    await files.write(f"{folder}/new", "12345")
    await eventually(
        lambda: any(e.type.value == "write" and e.entry.size == 5 for e in seen), "the write is seen"
    )
    await watcher.stop()
    await eventually(lambda: kernel_watches(guest) == 0, "the watch is released")


def test_a_streaming_watcher_ends_at_its_timeout(guest, folder):
    with Stream(
        guest, "/filesystem.Filesystem/WatchDir", {"path": folder}, {"Connect-Timeout-Ms": "50"}
    ) as stream:
        assert stream.next() == {"start": {}}
        assert stream.next()["error"]["code"] == "deadline_exceeded"


def test_a_watcher_that_has_missed_events_says_so(guest, sandbox):
    watcher = sandbox.files.watch_dir("/small")
    sandbox.commands.run(
        f"exec 3>/small/a 4>/small/b; for n in {{1..{limits.WATCH_EVENTS}}}; do echo >&3; echo >&4; done"
    )
    until(lambda: kernel_watches(guest) == 0, "the watcher has given up")
    with pytest.raises(RateLimitException, match="missed events"):
        until(lambda: not watcher.get_new_events(), "what it had is taken")
    watcher.stop()


def test_watchers_are_limited(sandbox, folder):
    watchers = [sandbox.files.watch_dir(folder) for _ in range(limits.WATCHERS)]
    with pytest.raises(RateLimitException, match=f"{limits.WATCHERS} watchers"):
        sandbox.files.watch_dir(folder)
    for watcher in watchers:
        watcher.stop()
    sandbox.files.watch_dir(folder).stop()
