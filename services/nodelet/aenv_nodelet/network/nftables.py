"""Running nft scripts inside this process, through libnftables(3)."""

import ctypes
import functools
import queue
import threading
import time

from aenv_core.errors import AenvError, Unsupported

# Closing a context's socket just after a commit waits for an RCU grace period, and holds up the
# namespace's next commit meanwhile. So a thread of its own closes each, this much later.
LINGER_SECONDS = 0.2

# The library has global state.
_lock = threading.Lock()
_spent: queue.SimpleQueue[tuple[float, ctypes.c_void_p]] = queue.SimpleQueue()


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError as error:
        raise Unsupported(f"cannot load libnftables; install the package nftables: {error}") from None
    library.nft_ctx_new.restype = ctypes.c_void_p
    library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    threading.Thread(target=_close_spent, args=(library,), name="nftables", daemon=True).start()
    return library


def _close_spent(library: ctypes.CDLL) -> None:
    while True:
        due, context = _spent.get()
        time.sleep(max(0, due - time.monotonic()))
        library.nft_ctx_free(context)


def apply(script: str) -> None:
    """One transaction, in the calling thread's network namespace: all of it takes effect, or none."""
    with _lock:
        library = _library()
        context = ctypes.c_void_p(library.nft_ctx_new(0))
        try:
            library.nft_ctx_buffer_error(context)
            if library.nft_run_cmd_from_buffer(context, script.encode()):
                reason = library.nft_ctx_get_error_buffer(context).decode(errors="replace")
                raise AenvError(f"cannot load firewall rules: {' '.join(reason.split())[:300]}")
        finally:
            _spent.put((time.monotonic() + LINGER_SECONDS, context))
