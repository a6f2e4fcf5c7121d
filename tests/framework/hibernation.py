"""Watching a sandbox hibernate."""

import json

from tests.framework.waiting import SCALE, until

IDLE_SECONDS = 0.3 * SCALE


def story(cluster, sandbox):
    """What the node has done with it. Asking wakes nobody."""
    logs = cluster.api.get(f"/sandboxes/{sandbox.sandbox_id}/logs").raise_for_status().json()["logs"]
    messages = (json.loads(entry["line"])["message"] for entry in logs)
    return [message for message in messages if "hibernat" in message or message in ("woke", "preempted")]


def await_sleep(cluster, sandbox, seconds=30):
    until(lambda: story(cluster, sandbox)[-1:] == ["hibernated"], "it hibernates", seconds)
