"""Logs: one JSON object a line on stderr.

`structlog.contextvars` carries `request_id` and `sandbox_id`, so each line that a request causes has them.
"""

import contextlib
import logging
import os
import sys

import structlog


class _Stderr:
    """Loses the line if it cannot be written: a full disk must not fail whatever was being logged."""

    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), f"{line}\n".encode())

    debug = info = warning = error = critical = exception = msg


def configure(service: str, level: str = "info") -> None:
    def name_service(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
        event["service"] = service
        return event

    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        name_service,
        structlog.processors.format_exc_info,
    ]
    render = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
        cache_logger_on_first_use=True,
    )
    # Libraries log through the standard module.
    handler = logging.StreamHandler(sys.stderr)
    formatter = structlog.stdlib.ProcessorFormatter
    handler.setFormatter(
        formatter(foreign_pre_chain=shared, processors=[formatter.remove_processors_meta, render])
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
