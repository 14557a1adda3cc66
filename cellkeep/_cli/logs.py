"""The server's log, on standard error."""

import datetime
import logging

from cellkeep._cli.terminal import printable
from cellkeep.store_sqlite.values import codec


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        ids = {key: value for key in ("session_id", "run_id") if (value := getattr(record, key, 0))}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            fields = {
                "time": time,
                "level": record.levelname.lower(),
                "message": record.getMessage(),
            }
            return codec.to_text(fields | ids | ({"exception": trace} if trace else {}))
        where = "".join(f" {key}={value!r}" for key, value in ids.items())
        line = f"{time:%H:%M:%S} {record.levelname} {record.getMessage()}{where}".replace(
            "\n", "\\n"
        )
        # Indented, so that text inside an exception cannot pass for a line of the log.
        return printable(f"{line}\n{trace}".replace("\n", "\n    ") if trace else line)


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json))
    logger = logging.getLogger("cellkeep")
    logger.addHandler(handler)
    logger.setLevel(level.upper())
    logger.propagate = False
