"""Building templates through the E2B SDK."""

import secrets

from e2b import Template

from tests.framework.sandboxes import PATIENCE
from tests.framework.waiting import until

# Leaves a value that shows whether the step ran again.
STAMP = "head -c 8 /dev/urandom | od -An -tx8 >"


def new_name():
    return f"t{secrets.token_hex(4)}"


def from_base(context="."):
    """No other test's steps are in its cache."""
    return Template(file_context_path=context).from_template("base").set_envs({"TEST": new_name()})


def build(template, name=None, log=None, **options):
    """Returns the name. The messages of its log are added to `log`."""
    name = name or new_name()
    heard = None if log is None else lambda entry: log.append(entry.message)
    Template.build(template, name, on_build_logs=heard, request_timeout=PATIENCE, **options)
    return name


def messages(started):
    return [entry.message for entry in Template.get_build_status(started).log_entries]


def until_logged(started, message):
    until(lambda: message in messages(started), f"the build logs {message!r}", seconds=60)


def ending(started):
    """Waits for a build that was started in the background, and returns its status."""

    def ended():
        status = Template.get_build_status(started)
        return status if status.status in ("ready", "error") else None

    return until(ended, "the build ends", seconds=90)
