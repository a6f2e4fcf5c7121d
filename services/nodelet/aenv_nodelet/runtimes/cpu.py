"""Naming a CPU, so that a guest is restored only on one with the features it has seen."""

import hashlib
import platform
from pathlib import Path


def cpu_identity() -> str:
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    fields = {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }
    vendor = fields.get("vendor_id") or fields.get("CPU implementer", "unknown")
    features = sorted((fields.get("flags") or fields.get("Features", "")).split())
    return f"{platform.machine()}-{vendor}-{hashlib.sha256(' '.join(features).encode()).hexdigest()[:12]}"
