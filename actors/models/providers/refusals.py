"""What a provider's error means: ask again as it is, repair the request, or tell the user.

Providers share no error codes, so this reads their words.
"""

import contextlib
import datetime
import email.utils
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from cellkeep.store_sqlite.values.errors import ModelError

Keys = Sequence[str]

_OUT_OF_MONEY = r"insufficient_quota|credit.balance|billing_|(spend|usage)_limit_(exceeded|reached)"
# The first that matches is the cause. `None` is a mistake in the agent's definition or the
# account, which the history has no part in.
_CAUSES: dict[str | None, str] = {
    None: r"invalid schema|invalid_function_parameters|\btools[.\[]\d|function_declarations"
    r"|(unsupported|unknown|unrecognized).(parameter|request argument)(?!\W+(input|messages)\W)"
    rf"|budget_tokens|v1/responses|api.key|model_not_found|invalid.model|{_OUT_OF_MONEY}",
    "context_length": r"context.(length|size|window|limit)|(prompt|input|messages) (is )?too long"
    r"|(content|output|text)\W+string too long|too many input tokens|input tokens exceed"
    r"|maximum (number of tokens|prompt length)|token count.{0,20}exceeds|range of input length"
    r"|reduce the length|too large for model|request too large.*tokens per min",
    "request_size": r"(request|entity|payload|body).{0,20}too.large|too (many|much) (images|media)"
    r"|(payload|message) size.{0,15}exceeds|maximum of \d+ (pdf pages|images)",
    "filtered": r"\bflagged\b|moderation|content.(filter|policy|management)|usage polic",
    "stale_reasoning": r"signature|encrypted.content|reasoning_(content|details)"
    r"|(thinking|reasoning)\W* (block|item)|type 'reasoning'|item with id",
    "bad_file": r"image|pdf|document\b|(media|mime).?type|multimodal|base64|data-uri"
    r"|\b(invalid_)?file(_data)?\b",
}
# Some servers give these a 403, a 404 or a 500, though they can never take the request.
_HOPELESS = "image input|image: unknown|(load|decode|process) image|item with id|was flagged"
# What errors inside a stream call themselves, where they give no number.
_STATUS_BY_NAME = {
    "authentication|invalid_api_key": 401,
    f"permission|{_OUT_OF_MONEY}": 403,
    "invalid_(?!response)|badrequest|policy|image_": 400,
    "not_found": 404,
    "too_large": 413,
}


class RejectedCallError(ModelError):
    """The provider found fault with the model's own call, which `written` is."""

    written = ""


def _rejected_call(error: Any) -> RejectedCallError | None:
    if not (isinstance(error, dict) and error.get("code") == "tool_use_failed"):
        return None
    rejected = RejectedCallError("The provider rejected the model's call.", cause="malformed")
    rejected.written = str(error.get("failed_generation") or "")
    return rejected


def from_response(status: int, detail: str, headers: Mapping[str, str], keys: Keys) -> ModelError:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if rejected := _rejected_call(json.loads(detail)["error"]):
            return rejected
    cause = "rate_limited" if status == 429 else "http_error"
    return _error(f"answered {status}", status, detail, keys, cause, headers)


def from_stream(error: Any, keys: Keys) -> ModelError:
    """The response began with a 200, so only the error itself says what kind it is."""
    if rejected := _rejected_call(error):
        return rejected
    fields = error if isinstance(error, dict) else {}
    names = " ".join(str(fields.get(field)) for field in ("code", "status", "type")).lower()
    if number := re.search(r"\b[45]\d\d\b", names):
        status = int(number[0])
    else:
        status = next((s for name, s in _STATUS_BY_NAME.items() if re.search(name, names)), 500)
    return _error("failed", status, str(error), keys, "stream", {})


def _error(
    verb: str, status: int, detail: str, keys: Keys, cause: str, headers: Mapping[str, str]
) -> ModelError:
    said = f"The model's server {verb}: {without_keys(detail, keys)}"
    found = [each for each, words in _CAUSES.items() if re.search(words, detail[:2000], re.I)]
    is_refusal = status in (400, 413, 415, 422)
    is_hopeless = found[:1] == ["context_length"] or re.search(_HOPELESS, detail, re.I)
    should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    if not should_retry and found[:1] != [None] and (is_refusal or (is_hopeless and status != 401)):
        cause = next(iter(found), None) or ("request_size" if status == 413 else cause)
        return ModelError(said, cause=cause, status=status, about_history=True)
    if is_broke := re.search(_OUT_OF_MONEY, detail):
        said += " Check the account's balance and spending limit."
    elif status in (401, 403):
        said += " Check the API key."
    passing = status in (408, 409, 429) or status >= 500
    retryable = passing and not is_broke if should_retry is None else should_retry
    return ModelError(
        said, cause=cause, retryable=retryable, retry_after=_retry_after(headers), status=status
    )


def without_keys(text: str, keys: Keys) -> str:
    """Servers like to quote the key that they refuse."""
    for key in filter(None, keys):
        text = text.replace(key, "[key]")
    return " ".join(text.split())[:500]


def keys_in(headers: Mapping[str, str]) -> list[str]:
    """Any long word in a header that the user gave may be a key."""
    return [word for value in headers.values() for word in value.split() if len(word) >= 8]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            if math.isfinite(seconds := float(headers.get(name, "")) * unit):
                return seconds
        except ValueError:
            continue
    try:
        when = email.utils.parsedate_to_datetime(headers.get("retry-after", ""))
        when = when.replace(tzinfo=when.tzinfo or datetime.UTC)
        return (when - datetime.datetime.now(datetime.UTC)).total_seconds()
    except (TypeError, ValueError):
        return None
