"""The one error hierarchy. A message is a sentence that names the action, the object and the cause.

`rpc` maps these to and from gRPC statuses, and the gateway maps them to HTTP.
"""

import contextlib
from collections.abc import Iterator


class AenvError(Exception):
    """A failure that is nobody's mistake and fits no narrower class."""


class InvalidArgument(AenvError):
    pass


class Unauthenticated(AenvError):
    pass


class NotFound(AenvError):
    pass


class AlreadyExists(AenvError):
    pass


class WrongState(AenvError):
    """The object exists, but its state does not allow the operation."""


class Uncapturable(AenvError):
    """A guest is in a state that its runtime cannot save. Users get it as a WrongState."""


class StaleEpoch(AenvError):
    """The sandbox has been resumed since the caller last looked."""


class NoCapacity(AenvError):
    """A limit was reached and nothing was done, so trying later is safe."""


class Unsupported(AenvError):
    pass


class Unavailable(AenvError):
    """A service is down or unreachable. It may have begun the operation."""


class TimedOut(AenvError):
    pass


class Corrupt(AenvError):
    """Stored bytes are not what was written."""


@contextlib.contextmanager
def first_error() -> Iterator[None]:
    """Raises the first error of a task group that fails, in place of the group."""
    try:
        yield
    except ExceptionGroup as errors:  # `except*` would wrap it again before Python 3.11.4
        raise errors.exceptions[0] from None
