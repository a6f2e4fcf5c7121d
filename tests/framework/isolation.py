"""Keeps a test run off the machine's network and out of its mount table."""

import ctypes
import os
import signal
import subprocess

CLONE_NEWNS = 0x20000
CLONE_NEWNET = 0x40000000


def isolate():
    """Moves this process, which must have one thread, into namespaces with loopback and no route out."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(CLONE_NEWNET | CLONE_NEWNS):
        raise SystemExit(f"the tests need root, as `make test` gives them: {os.strerror(ctypes.get_errno())}")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # A job in the background ignores it, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            del os.environ[name]
    # Left unset, the SDK talks to its vendor. Fixtures name the real addresses.
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"):
        os.environ[name] = "http://127.0.0.1:1"
