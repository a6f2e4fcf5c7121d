"""A service's log."""

import subprocess
import sys

PROGRAM = """
import structlog
from aenv_core import logs
logs.configure("test")
structlog.get_logger().error("lost")
print("it goes on")
"""


def test_a_line_that_a_full_disk_refuses_does_not_fail_its_service():
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, stderr=full, text=True)
    assert (done.returncode, done.stdout) == (0, "it goes on\n")
