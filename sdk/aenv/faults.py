"""Whether an error is the platform's fault. No I/O.

A guest can forge any reply of its envd, and cut any connection to it. So an error from that side counts only
if the sandbox's events say so, the gateway cannot be reached, or the error bears the platform's mark.
"""

from collections.abc import Iterable, Iterator

import e2b
import httpx

from aenv.records import Event
from aenv_cli.client.api import FULL
from aenv_core.errors import AenvError
from aenv_core.ids import platform_mark


class PlatformFault(AenvError):
    """The platform broke a rollout, so its result says nothing of the policy: run it again.

    It is no `SandboxException`, so that code which scores those as failed attempts does not catch it.
    """


class ClusterFull(PlatformFault, e2b.RateLimitException):
    """There was no room, and nothing was done."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.status_code = 429


class ClusterUnavailable(PlatformFault, e2b.ServiceBusyException):
    """A service did not answer. The call can be tried again."""


def in_events(sandbox_id: str, events: Iterable[Event]) -> PlatformFault | None:
    blamed = next((event for event in events if event.platform_fault), None)
    return PlatformFault(f"the platform broke sandbox {sandbox_id}: {blamed}") if blamed else None


def of_api(error: Exception, *, about_a_guest: bool) -> PlatformFault | None:
    """Of a call to the API. A guest can make one about it slow, or fail it with a 500."""
    status = getattr(error, "status_code", None) or 0
    if status == 429 and (about_a_guest or FULL in str(error)):
        return ClusterFull(str(error))
    failed = status >= 500 or isinstance(error, httpx.TransportError)
    if status in (502, 503, 504) or (failed and not about_a_guest) or _was_never_sent(error):
        return ClusterUnavailable(_explained(error))
    is_cut = isinstance(error, httpx.TransportError) and not isinstance(error, httpx.TimeoutException)
    return ClusterUnavailable(_explained(error)) if is_cut else None


def of_traffic(error: Exception, traffic_token: str | None) -> PlatformFault | None:
    """Of a request to the sandbox itself."""
    is_marked = traffic_token and any(platform_mark(traffic_token) in str(it) for it in _causes(error))
    if is_marked and isinstance(error, e2b.RateLimitException):
        return ClusterFull(str(error))
    return ClusterUnavailable(_explained(error)) if is_marked or _was_never_sent(error) else None


def _was_never_sent(error: BaseException) -> bool:
    """The SDK's transport raises ConnectionError itself only if it cannot connect."""
    kinds = (ConnectionError, httpx.ConnectError, httpx.ConnectTimeout)
    return any(type(it) in kinds for it in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__


def _explained(error: Exception) -> str:
    return f"the cluster did not carry out the call: {str(error) or type(error).__name__}"
