"""The `ckptmgr` logger, which writes to standard error until the program configures logging itself."""

import logging
import sys
from contextlib import nullcontext, suppress

from ckptmgr.redact import redact_text


def printable(text: object) -> str:
    """Escape control characters, so that text from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _scrub(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(redact_text(record.getMessage())), None
    return True


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not logging.getLogger().handlers:
            bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
            # A progress bar that is showing is taken down for the line, and drawn again under it.
            # Ctrl-C may have ended the reader of a pipe, which must not fail the save that is being logged.
            with (
                suppress(OSError, ValueError),
                bars.external_write_mode(sys.stderr) if bars and bars._instances else nullcontext(),
            ):
                logging.StreamHandler(sys.stderr).emit(logging.makeLogRecord({"msg": f"ckptmgr: {record.msg}"}))


log = logging.getLogger("ckptmgr")
log.setLevel(log.level or logging.INFO)
log.addFilter(_scrub)
log.addHandler(_Fallback())
