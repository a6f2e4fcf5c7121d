"""The signs, in a command's output and ending, that a timeout of the guest's own has run out.

The host cannot see a guest's timers. But nearly all that enforces a timeout says so, or ends with a status
that shows it.
"""

import base64

_PHRASES = ("timeout", "timed out", "time limit", "deadline exceeded")
_WORDS = {
    spell(phrase).encode() for phrase in _PHRASES for spell in (str, str.capitalize, str.title, str.upper)
}
# As envd words them: the status of `timeout`, and SIGKILL, SIGALRM and SIGTERM. It names any kill for memory.
_ENDINGS = [b"exit status %d" % code for code in (124, 137, 142, 143)]
_ENDINGS += [b"signal: killed", b"signal: alarm clock", b"signal: terminated"]
_OWN_LIMIT = b" (out of memory)"
# What a search must keep of one piece, to find a sign that the next piece ends.
OVERLAP_BYTES = 32


def _in_base64(word: bytes) -> list[bytes]:
    """envd sends output in base64, where a word looks one of three ways, by its offset."""
    return [
        base64.b64encode(bytes(offset) + word)[(offset * 8 + 5) // 6 : (offset + len(word)) * 8 // 6]
        for offset in range(3)
    ]


_SPELLINGS = _WORDS.union(*map(_in_base64, _WORDS))


def shows_timeout(reply: bytes) -> bool:
    """A regular expression for all of the signs takes seven times as long."""
    signs = _SPELLINGS if _OWN_LIMIT in reply else [*_ENDINGS, *_SPELLINGS]
    return any(sign in reply for sign in signs)
