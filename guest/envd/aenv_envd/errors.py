"""The one error that reaches a client, and what the kernel's errors become."""

import errno

# Each kind's code in the Connect protocol, and its HTTP status.
INVALID = ("invalid_argument", 400)
UNAUTHENTICATED = ("unauthenticated", 401)
DENIED = ("permission_denied", 403)
NOT_FOUND = ("not_found", 404)
WRONG_METHOD = ("unimplemented", 405)
EXISTS = ("already_exists", 409)
CONFLICT = ("failed_precondition", 409)
TOO_LARGE = ("invalid_argument", 413)
WRONG_FORMAT = ("invalid_argument", 415)
EXHAUSTED = ("resource_exhausted", 429)
HEAD_TOO_LARGE = ("invalid_argument", 431)
INTERNAL = ("internal", 500)
UNREACHABLE = ("unavailable", 502)
DEADLINE = ("deadline_exceeded", 504)
NO_SPACE = ("internal", 507)

_KINDS = {
    NOT_FOUND: (errno.ENOENT,),
    DENIED: (errno.EACCES, errno.EPERM, errno.EROFS),
    EXISTS: (errno.EEXIST, errno.ENOTEMPTY),
    NO_SPACE: (errno.ENOSPC, errno.EDQUOT),
    EXHAUSTED: (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM),
    INVALID: (
        *(errno.EBUSY, errno.EINVAL, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG),
        *(errno.ENOTDIR, errno.ENOTSUP, errno.ENXIO, errno.ETXTBSY, errno.EXDEV),
    ),
}


class Refusal(Exception):
    def __init__(self, kind: tuple[str, int], message: str) -> None:
        self.code, self.status = kind
        # A message may quote the request, which can be huge.
        self.message = message if len(message) < 2000 else f"{message[:1000]}...{message[-500:]}"
        super().__init__(self.message)


class attempt:
    """`with attempt("read /x"):` turns an OSError into "cannot read /x: no such file or directory"."""

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, ConnectionError):
            kind = next((kind for kind, numbers in _KINDS.items() if error.errno in numbers), INTERNAL)
            raise Refusal(kind, f"cannot {self._action}: {str(error.strerror).lower()}") from None
