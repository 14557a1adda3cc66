"""What the providers' clients share."""

import datetime
import email.utils
import math
from collections.abc import Mapping

from cellkeep.store_sqlite import codec
from cellkeep.store_sqlite.errors import ModelError
from cellkeep.store_sqlite.records import Message

# Several providers refuse a history that ends with their own words, as a resumed turn's does.
GO_ON = "Continue from where you stopped."


def result_text(message: Message) -> str:
    text = message.result if isinstance(message.result, str) else codec.to_text(message.result)
    return (text or "(no output)") if message.outcome == "ok" else f"[{message.outcome}] {text}"


def refusal(status: int, detail: str, headers: Mapping[str, str], key: str | None) -> ModelError:
    passing = status in (408, 409, 429) or status >= 500
    hint = " Check the API key." if status in (401, 403) else ""
    return ModelError(
        f"The model's server answered {status}: {without_key(detail, key)}{hint}",
        cause="rate_limited" if status == 429 else "http_error",
        retryable=passing and "insufficient_quota" not in detail,
        retry_after=_retry_after(headers.get("retry-after", "")),
    )


def without_key(text: str, key: str | None) -> str:
    """Servers like to quote the key that they refuse."""
    return " ".join((text.replace(key, "[key]") if key else text).split())[:500]


def silence(seconds: float) -> ModelError:
    return ModelError(f"The model sent nothing for {seconds:g} s.", cause="silent", retryable=True)


def cut_short() -> ModelError:
    message = "The model's stream ended before the reply was finished."
    return ModelError(message, cause="cut_short", retryable=True)


def _retry_after(header: str) -> float | None:
    try:
        return seconds if math.isfinite(seconds := float(header)) else None
    except ValueError:
        pass
    try:
        when = email.utils.parsedate_to_datetime(header)
        return (when - datetime.datetime.now(datetime.UTC)).total_seconds()
    except (TypeError, ValueError):
        return None
