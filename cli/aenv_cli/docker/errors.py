"""The errors that only the socket has, and the status that Docker gives for each kind."""

from aenv_core import errors
from aenv_core.errors import AenvError

NOT_OFFERED = "aenv does not offer"


class Broken(AenvError):
    """The platform has broken a container. Whatever it would still say cannot be trusted."""


class Crashed(AenvError):
    """A container has ended its own sandbox, and with it lost its disk."""

    def __init__(self, message: str, *, out_of_memory: bool) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Cut(AenvError):
    """A request to envd broke off, and may have been carried out."""


class Refused(AenvError):
    """By envd."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Forbidden(AenvError):
    pass


class NotModified(AenvError):
    pass


_STATUS = {
    NotModified: 304,
    errors.InvalidArgument: 400,
    errors.Unsupported: 400,
    Forbidden: 403,
    errors.NotFound: 404,
    errors.AlreadyExists: 409,
    errors.WrongState: 409,
    errors.Unavailable: 503,
}


def status_of(error: AenvError) -> int:
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)


def refusal(what: str, advice: str = "") -> errors.Unsupported:
    return errors.Unsupported(f"{NOT_OFFERED} {what}{advice and ': '}{advice}")
