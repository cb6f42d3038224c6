"""Our exceptions, and the one place that warns of a fallback."""

import logging

logger = logging.getLogger("aimdo")
_said: dict[str, None] = {}  # in order


class AimdoError(Exception):
    """Base of all aimdo's exceptions."""


class BackendError(AimdoError, RuntimeError):
    """There is no usable plugin or device."""


class UsageError(AimdoError, ValueError):
    """The call was wrong, and changed nothing."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument is of the wrong kind."""


class CheckpointError(AimdoError, OSError, ValueError):
    """A checkpoint cannot be read, or does not fit the model."""


class ReportError(AimdoError, OSError):
    """The report cannot be written there."""


class ExhaustedError(AimdoError, MemoryError):
    """Memory ran out although everything evictable was evicted."""


class DriverError(AimdoError, RuntimeError):
    """The driver failed, and retrying did not help."""


class CaptureError(AimdoError, RuntimeError):
    """The call cannot be made during a graph capture, or a graph must be captured again."""


class PageoutError(AimdoError, RuntimeError):
    """A page was in the way, and its owner could not save it."""


def warn_once(message: str) -> None:
    if message not in _said:
        _said[message] = None
        logger.warning("aimdo: %s", message)


def warnings_given() -> list[str]:
    return list(_said)
