"""Performing an operation: its checks here, and its rule wherever the session's owner is."""

from collections.abc import Awaitable
from typing import Any

import attrs
import msgspec

from cellkeep.actors.api.caller_request import Call
from cellkeep.actors.api.operation_row import BaseOperation
from cellkeep.actors.api.operations import find_operation
from cellkeep.actors.api.visibility import Sight
from cellkeep.actors.runtime.interfaces import Kernel, Peer
from cellkeep.actors.runtime.ownership.forwarding import Handler, route
from cellkeep.store_sqlite.cells.invocations import OnlyRead
from cellkeep.store_sqlite.transaction import Caller
from cellkeep.store_sqlite.values import codec
from cellkeep.store_sqlite.values.errors import TooLargeError

_SMALL_BYTES = 16 * 1024


class Checked(msgspec.Struct):
    """A request that is within the limits. `data` is an upload's, which has a limit of its own."""

    caller: Caller
    name: str
    arguments: dict[str, Any]
    data: bytes | None
    is_small: bool


async def perform(
    kernel: Kernel, caller: Caller, session_id: str, name: str, arguments: dict[str, Any]
) -> Any:
    """Every way in comes through here, or through `check` and `perform_here`."""
    operation, request = find_operation(name), check(kernel, caller, name, arguments)

    async def there(peer: Peer) -> Any:
        _make_repeatable(kernel, operation, request)
        only_read, result = await peer.call(_PERFORM.name, session_id, [request], _ANSWER.decode)
        return codec.unpack(result, OnlyRead if only_read else operation.result_type)

    return await route(
        kernel,
        session_id,
        lambda: perform_here(kernel, session_id, request),
        there,
        repeatable=operation.repeatable or caller.run_id is not None,
        is_patient=caller.run_id is not None,
    )


def check(kernel: Kernel, caller: Caller, name: str, arguments: dict[str, Any]) -> Checked:
    policy, limits, what = find_operation(name).policy, kernel.limits, f"The arguments of {name}"
    data = arguments.get("data") if policy.transfer == "upload" else None
    data = data if isinstance(data, bytes) else None
    rest = arguments if data is None else {**arguments, "data": None}
    plain = codec.checked(rest, what, limits.json_depth)
    size = len(codec.encode(plain))
    if size > limits.request_bytes and size - _size_of_files(plain) > limits.request_bytes:
        raise TooLargeError(f"{what} are {size} bytes; the limit is {limits.request_bytes}.")
    return Checked(caller, name, plain, data, policy.is_small and size < _SMALL_BYTES)


def perform_here(kernel: Kernel, session_id: str, request: Checked) -> Awaitable[Any]:
    """Raises `WrongNodeError` if another process has the session."""
    operation, given = find_operation(request.name), request.arguments
    given = given if request.data is None else given | {"data": request.data}
    arguments = operation.arguments.check(given, f"The arguments of {request.name}")
    call = Call(kernel, session_id, request.caller, request.is_small)
    if request.caller.has_session_token:
        return _as_a_token_sees_it(operation, call, arguments)
    return operation.perform(call, arguments)


async def _as_a_token_sees_it(operation: BaseOperation, call: Call, arguments: Any) -> Any:
    sight = Sight(call.caller, call.kernel.stream(call.session_id))
    return sight.of_result(
        operation.name, operation.scope, await operation.perform(call, arguments)
    )


def _make_repeatable(kernel: Kernel, operation: BaseOperation, request: Checked) -> None:
    """The owner may die before it answers, and its heir must then know the request again."""
    new_id = kernel.platform.new_id
    request.arguments = operation.policy.with_id(request.arguments, new_id)
    if operation.starts_a_turn and request.arguments.get("run_id") is None:
        request.arguments["run_id"] = new_id()
    caller = request.caller
    if caller.run_id and not (operation.repeatable or caller.write_id or caller.is_trying_out):
        request.caller = attrs.evolve(caller, write_id=f"{operation.name} {new_id()}")


async def perform_for_a_peer(kernel: Kernel, session_id: str, request: Checked) -> tuple[bool, Any]:
    result = await perform_here(kernel, session_id, request)
    return isinstance(result, OnlyRead), result


_PERFORM = Handler(perform_for_a_peer)
_ANSWER: msgspec.json.Decoder[tuple[bool, Any]] = msgspec.json.Decoder(tuple[bool, msgspec.Raw])


def _size_of_files(arguments: dict[str, Any]) -> int:
    """Those inside an input become artifacts, which have a limit of their own."""
    try:
        parts = [part for message in arguments["input"] for part in message.get("parts", ())]
        return sum(len(part.get("data", "")) for part in parts)
    except (KeyError, TypeError, AttributeError):
        return 0
