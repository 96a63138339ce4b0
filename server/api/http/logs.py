"""Logs on standard error, as text or as one JSON object a line."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

QUOTED = re.compile(r"""(?<!\w)['"`].*['"`]|(?<!\w)['"`].*""", re.DOTALL)
access_log = logging.getLogger("tailrace.access")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(line | getattr(record, "facts", {}))


def configure_logs(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tailrace").setLevel(logging.INFO)


def redacted(message: str) -> str:
    """An error without what it may quote of the request: text in quotes, and a library's own explanation."""
    return ": ".join(QUOTED.sub("...", message).partition("\n")[0].split(": ")[:2])[:300]


def log_request(request_id: str, route: str, status: int, seconds: float, details: dict[str, Any]) -> None:
    facts = {"request_id": request_id, "route": route, "status": status, "seconds": seconds} | details
    pairs = "".join(f" {name}={value!a}" for name, value in details.items())
    access_log.info("%s %s %d %.3f s%s", request_id, route, status, seconds, pairs, extra={"facts": facts})
