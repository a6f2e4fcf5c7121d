"""A process in a sandbox that holds values in its memory and nowhere else."""

import shlex

from tests.framework.sandboxes import sh

# In bash, which starts at once even on an emulated host. Each request is a line: a value to add, or nothing.
_SCRIPT = """
mkfifo /tmp/ask /tmp/answer
values=()
while read -r value </tmp/ask; do
    [ -z "$value" ] || values+=("$value")
    echo "${values[*]}" >/tmp/answer
done
"""


def start_rememberer(sandbox, as_daemon=False):
    if as_daemon:
        sh(sandbox, f"({_SCRIPT}) &>/dev/null &")
    else:
        sandbox.commands.run(_SCRIPT, background=True, timeout=0).disconnect()
    sh(sandbox, "until [ -p /tmp/answer ]; do sleep 0.02; done")


def remember(sandbox, value=""):
    """Adds the value, if there is one, and returns all that the process holds."""
    return sh(sandbox, f"echo {shlex.quote(value)} >/tmp/ask; cat /tmp/answer").split()
