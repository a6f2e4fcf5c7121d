"""What the sandbox uses. A virtual machine asks /proc, and a container asks its cgroup."""

import os
import time

from aenv_envd.system.small_files import read

_CGROUP = "/sys/fs/cgroup"


def _field(text: str, name: str) -> int:
    """The number after `name` at the start of a line."""
    _, found, rest = f"\n{text}".replace(":", " ").partition(f"\n{name} ")
    return int(rest.split(None, 1)[0]) if found else 0


def _number(text: str) -> int:
    """0 for no file, and for no limit."""
    return int(text) if text.strip().isdigit() else 0


def _ticks_of_processes() -> int:
    """The CPU time of all processes, and of the children that they have reaped."""
    pids = filter(str.isdigit, os.listdir("/proc"))
    return sum(sum(map(int, read(f"/proc/{pid}/stat").rpartition(")")[2].split()[11:15])) for pid in pids)


class Usage:
    def __init__(self) -> None:
        self.own_kernel = read("/proc/self/uid_map").split() in ([], ["0", "0", "4294967295"])
        self._kills = self._kills_before_restore = 0
        self._kills_counter = self._read_kills()
        self._cpu_sample = time.monotonic(), self._cpu_seconds()

    def after_restore(self) -> None:
        """A restored container is in a new cgroup, whose counters start again."""
        if not self.own_kernel:
            self._kills_counter = self._read_kills()
            self._cpu_sample = time.monotonic(), 0.0
        self._kills_before_restore = self.memory_kills()

    def strain(self) -> dict[str, int]:
        """What the host cannot see of a virtual machine: kills since the restore, and bytes read again."""
        if not self.own_kernel:
            return {}
        pages = _field(read("/proc/vmstat"), "workingset_refault_file")
        kills = self.memory_kills() - self._kills_before_restore
        return {"oom_kills": kills, "refaulted": pages * os.sysconf("SC_PAGESIZE")}

    def memory_kills(self) -> int:
        """A count that rises whenever the kernel kills one of the sandbox's processes for memory."""
        counter = self._read_kills()
        self._kills += max(0, counter - self._kills_counter)
        self._kills_counter = counter
        return self._kills

    def _read_kills(self) -> int:
        if self.own_kernel:
            return _field(read("/proc/vmstat"), "oom_kill")
        events = read(f"{_CGROUP}/memory.events") or read(f"{_CGROUP}/memory/memory.oom_control")
        return _field(events, "oom_kill")

    def metrics(self) -> dict[str, object]:
        """CPU use is the mean since the last call, where 100 is all of the sandbox's CPUs."""
        then, used_then = self._cpu_sample
        now, used = self._cpu_sample = time.monotonic(), self._cpu_seconds()
        cpus = self._cpus()
        total, in_use, cache = self._memory()
        disk = os.statvfs("/")
        return {
            "ts": int(time.time()),
            "cpu_count": cpus,
            "cpu_used_pct": round(
                min(100, max(0, 100 * (used - used_then) / cpus / max(now - then, 1e-3))), 2
            ),
            "mem_total": total,
            "mem_used": in_use,
            "mem_cache": cache,
            "disk_total": disk.f_blocks * disk.f_frsize,
            "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        }

    def _cpus(self) -> int:
        if self.own_kernel:
            return len(os.sched_getaffinity(0))
        quota, period = read(f"{_CGROUP}/cpu.max").split() or (
            read(f"{_CGROUP}/cpu/cpu.cfs_quota_us"),
            read(f"{_CGROUP}/cpu/cpu.cfs_period_us"),
        )
        return -(-_number(quota) // _number(period)) if _number(quota) else len(os.sched_getaffinity(0))

    def _cpu_seconds(self) -> float:
        if not self.own_kernel:
            microseconds = _field(read(f"{_CGROUP}/cpu.stat"), "usage_usec")
            nanoseconds = microseconds * 1000 or _number(read(f"{_CGROUP}/cpu/cpuacct.usage"))
            return nanoseconds / 1e9 or _ticks_of_processes() / os.sysconf("SC_CLK_TCK")
        user, nice, system, _, _, interrupts, soft = map(int, read("/proc/stat").split(None, 8)[1:8])
        return (user + nice + system + interrupts + soft) / os.sysconf("SC_CLK_TCK")

    def _memory(self) -> tuple[int, int, int]:
        """All there is, what is in use, and the page cache, in bytes."""
        info = read("/proc/meminfo")
        total = _field(info, "MemTotal") * 1024
        layouts = (
            ("memory.max", "memory.current", "memory.stat", ""),
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_"),
        )
        for limit, current, statistics, prefix in () if self.own_kernel else layouts:
            if charged := _number(read(f"{_CGROUP}/{current}")):
                text = read(f"{_CGROUP}/{statistics}")
                cache = _field(text, f"{prefix}active_file") + _field(text, f"{prefix}inactive_file")
                return (
                    min(total, _number(read(f"{_CGROUP}/{limit}")) or total),
                    max(0, charged - cache),
                    cache,
                )
        return total, total - _field(info, "MemAvailable") * 1024, _field(info, "Cached") * 1024
