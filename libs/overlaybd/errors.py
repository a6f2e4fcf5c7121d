"""A caller's mistake is a ValueError and the host's failure an OSError. This is the third kind."""


class CorruptLayer(Exception):
    """The bytes are not a whole, valid layer."""
