"""Every error that cellkeep raises, and its form on the wire."""

import contextlib
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

_BY_NAME: dict[str, type["CellkeepError"]] = {}


class CellkeepError(Exception):
    """The base of all errors. `code` names the family and `cause` the exact reason."""

    code: ClassVar[str] = "internal_error"
    http_status: ClassVar[int] = 500
    retryable: bool = False

    def __init_subclass__(cls) -> None:
        _BY_NAME.setdefault(cls.__name__, cls)

    def __init__(
        self,
        message: str,
        *,
        cause: str | None = None,
        retryable: bool | None = None,
        **details: Any,
    ) -> None:
        super().__init__(message)
        self.message = str(message)
        self.cause = None if cause is None else str(cause)
        self.details = details
        if retryable is not None:
            self.retryable = bool(retryable)


class InvalidRequestError(CellkeepError, ValueError):
    """The request, or a definition, is malformed."""

    code = "invalid_request"
    http_status = 400


class UnauthorizedError(CellkeepError):
    """The token is missing, wrong or expired."""

    code = "unauthorized"
    http_status = 401


class ForbiddenError(CellkeepError):
    """The caller may not do this."""

    code = "forbidden"
    http_status = 403


class NotFoundError(CellkeepError):
    """The request names something that does not exist."""

    code = "not_found"
    http_status = 404


class TooLargeError(CellkeepError):
    """A value is over its size limit."""

    code = "too_large"
    http_status = 413


class OverloadedError(CellkeepError):
    """Nothing was done, and the same request may succeed later."""

    code = "overloaded"
    http_status = 429
    retryable = True


class WrongNodeError(CellkeepError):
    """The session has moved to another process, and nothing was done."""

    code = "wrong_node"
    http_status = 421
    retryable = True


class StorageError(CellkeepError):
    """The disk or a file failed."""

    code = "storage_error"
    http_status = 503


class ModelError(CellkeepError):
    """The model failed. A `Model` raises it with `retryable=True` to be asked again."""

    code = "model_error"
    http_status = 502


class RunFailedError(CellkeepError):
    """A run was aborted, reached a limit, or its own code raised."""

    code = "run_failed"


class ToolCallError(RunFailedError):
    """A tool or sub-agent that a workflow called gave no result."""

    @property
    def outcome(self) -> str:
        """One of "error", "denied", "not_executed" and "unknown"."""
        return str(self.cause)


class ToolError(CellkeepError):
    """Raise it in a tool to tell the model and the user what went wrong. They see its message."""

    code = "tool_failed"
    http_status = 422


class MethodError(CellkeepError):
    """A cell's method failed, and all that it did was undone. Raise it to refuse a call."""

    code = "method_failed"
    http_status = 422


class AgentAlreadyRunningError(CellkeepError):
    """Another run is driving the session."""

    code = "state_already_running"
    http_status = 409

    @property
    def current_run_id(self) -> str | None:
        """The run to attach to."""
        return self.details.get("current_run_id")


class RunStartConflictError(AgentAlreadyRunningError):
    """The entry lost to another run."""

    code = "state_run_start_conflict"


class RunStartRejectedError(CellkeepError):
    """The entry cannot start, and not because another run is driving."""

    code = "state_run_start_conflict"
    http_status = 409


class RunSupersededError(CellkeepError):
    """The run no longer has the session."""

    code = "state_run_superseded"
    http_status = 409


class _ConcurrencyError(CellkeepError):
    code = "state_concurrency_conflict"
    http_status = 409


class StaleStateError(_ConcurrencyError):
    """The write was derived from a version that is no longer current."""

    @property
    def current_version(self) -> int:
        """The version to derive from."""
        return int(self.details["current_version"])

    @property
    def current_value(self) -> Any:
        """The state or document at that version."""
        return self.details.get("current_value")


class StepCommitConflictError(_ConcurrencyError):
    """A run's `save_state` was stale when its step was committed."""


class FencingTokenMismatchError(_ConcurrencyError):
    """The token belongs to a lease that has ended."""


class AnswerConflictError(_ConcurrencyError):
    """The call already has a different answer."""


class LockHeldError(_ConcurrencyError):
    """Someone else holds the lock. `details` has its `holder` and `expires_at`."""

    retryable = True


class TransportError(CellkeepError):
    """The server could not be reached, or the connection broke."""

    code = "transport_error"
    http_status = 502


class RunStartAbandonedError(TransportError):
    """The entry did not start and now never will. Send it again with a new run id."""

    retryable = True


class RunStartOutcomeUnknownError(TransportError):
    """The entry may or may not have started. Send it again only with the same run id."""


def classify_error(error: BaseException) -> str:
    """Give any exception's code; `state_already_running` if another run is driving."""
    if isinstance(error, AgentAlreadyRunningError):
        return AgentAlreadyRunningError.code
    return error.code if isinstance(error, CellkeepError) else CellkeepError.code


def error_to_wire(error: CellkeepError) -> dict[str, Any]:
    return {
        "type": type(error).__name__,
        "code": error.code,
        "cause": error.cause,
        "message": error.message,
        "retryable": error.retryable,
        **{name: value for name, value in error.details.items() if _can_be_sent(value)},
    }


def _can_be_sent(detail: object) -> bool:
    try:
        msgspec.to_builtins(detail, str_keys=True)
    except (TypeError, RecursionError):
        return False
    return True


def is_shutting_down(error: CellkeepError) -> bool:
    return isinstance(error, OverloadedError) and error.cause == "shutting_down"


def error_from_wire(fields: Mapping[str, Any]) -> CellkeepError:
    kind = _BY_NAME.get(fields["type"], CellkeepError)
    # A user's subclass may take other arguments.
    error, named = kind.__new__(kind), fields.keys() - {"type", "code"}
    CellkeepError.__init__(error, **{name: fields[name] for name in fields if name in named})
    return error


def first_in(error: BaseException) -> BaseException:
    """The exception itself or, if it is a group, the first real exception inside it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """One line about an exception, looking inside groups."""
    error = first_in(error)
    with contextlib.suppress(Exception):
        if text := str(error):
            return f"{type(error).__name__}: {text}"
    return type(error).__name__


def quoted_in(error: BaseException) -> str | None:
    """The class of the exception whose text `error` holds. Such text is only for operators."""
    error = first_in(error)
    if not isinstance(error, CellkeepError):
        # A `SystemExit` or the like comes wrapped, so that it stops only its run.
        return type(
            error if isinstance(error.__cause__, Exception | None) else error.__cause__
        ).__name__
    if isinstance(error, ToolError | ForbiddenError):
        return None
    if any(isinstance(e, ModelError) and "status" in e.details for e in (error, error.__cause__)):
        # A provider's words may name the account, its balance or part of its key.
        return f"{type(error).__name__} with the cause {error.cause}"
    inner: BaseException | None = error
    for _ in range(10):
        if (inner := inner and (inner.__cause__ or inner.__context__)) is None:
            break
        # What msgspec says is about the caller's own input.
        is_foreign = not isinstance(inner := first_in(inner), CellkeepError | msgspec.MsgspecError)
        if is_foreign and describe(inner)[:60] in error.message:
            return type(inner).__name__
    return type(error).__name__ if error.cause == "exception" else None


def status_behind(error: BaseException) -> int | None:
    """Providers' SDKs and the frameworks all call it `status_code`."""
    inner: BaseException | None = error
    for _ in range(10):
        if inner is None:
            break
        status = vars(inner := first_in(inner)).get("status_code")
        if isinstance(inner, ModelError | ToolCallError):
            status = inner.details.get("status")
        if type(status) is int and 400 <= status < 600:
            return status
        inner = inner.__cause__
    return None


def without_its_text(name: str, id: str) -> str:
    return f"{name} (error {id}). The server's log says more."
