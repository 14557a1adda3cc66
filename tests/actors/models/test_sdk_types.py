"""Each member of the SDKs' own types has a stated fate, so a new member fails a test here."""

import base64
import typing

import pytest

from tests.actors.models.support import chat_with
from tests.fakes.anthropic import anthropic_stream, anthropic_text
from tests.fakes.chat import chunk
from tests.fakes.common import SSE, data, event, png
from tests.support.helpers import finish, results

beta = pytest.importorskip("anthropic.types.beta", reason="needs the anthropic extra")
responses = pytest.importorskip("openai.types.responses", reason="needs openai")
chunks = pytest.importorskip("openai.types.chat.chat_completion_chunk", reason="needs openai")

DONE = b"data: [DONE]\n\n"
USE = [{"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 1}}]
CALL = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1}'}
PIECE = {"index": 0, "id": "c1", "function": {"name": "add", "arguments": '{"a": 1}'}}


def names_in(kind, field=None):
    """The values of a literal, or the tags of a union."""
    if field is not None:
        return names_in(kind.model_fields[field].annotation)
    if isinstance(kind, str):
        return {kind}
    if "type" in getattr(kind, "model_fields", ()) and not typing.get_origin(kind):
        return names_in(kind, "type")
    return {name for each in typing.get_args(kind) for name in names_in(each)}


def response(*items, status="completed", before=(), **fields):
    whole = {"status": status, "output": items, **fields}
    name = "incomplete" if status == "incomplete" else "completed"
    return [SSE, *before, event(f"response.{name}", response=whole)]


def said(text):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    }


async def fate_of_the_call(frames, dialect, **options):
    async with chat_with(frames, dialect=dialect, agent={"model_retries": 0}, **options) as (
        session,
        _,
    ):
        result = await finish(session)
        return result.error.cause if result.error else (await results(session))[0].outcome


async def first_and_next(frames, dialect, **options):
    """The turn's result and messages, and the request that would follow it."""
    async with chat_with(frames, dialect=dialect, **options) as (session, provider):
        provider.dialect.check = lambda body: None  # These replies are not the fake's own.
        result = await finish(session)
        messages = (await session.snapshot()).messages
        await finish(session)
        return result, messages, provider.requests[1]


STOP_REASONS = {
    **dict.fromkeys(["end_turn", "tool_use", "pause_turn", "compaction"], "ok"),
    **dict.fromkeys(
        ["max_tokens", "model_context_window_exceeded", "stop_sequence"], "not_executed"
    ),
    "refusal": "refusal",
    "server_timeout": "cut_short",
    "schema_enforcement_failed": "malformed",
    "unheard_of": "unknown_ending",
}


@pytest.mark.parametrize("reason", sorted(names_in(beta.BetaStopReason) | {"unheard_of"}))
async def test_anthropic_s_stop_reasons(reason):
    script = anthropic_stream(USE, stop_reason=reason)
    async with chat_with(script, dialect="anthropic", agent={"model_retries": 0}) as (
        session,
        provider,
    ):
        provider.dialect.check = lambda body: None
        result = await finish(session)
        fate = result.error.cause if result.error else (await results(session))[0].outcome
    assert fate == STOP_REASONS[reason]


CARRIED_BLOCKS = """advisor_tool_result bash_code_execution_tool_result code_execution_tool_result compaction
    container_upload fallback mcp_tool_listing mcp_tool_result mcp_tool_use server_tool_use tool_search_tool_result
    text_editor_code_execution_tool_result web_fetch_tool_result web_search_tool_result""".split()  # noqa: SIM905


def test_anthropic_s_other_members_are_known():
    read = {"text", "thinking", "redacted_thinking", "tool_use"}
    assert names_in(beta.BetaRawContentBlockStartEvent, "content_block") == {*CARRIED_BLOCKS, *read}
    deltas = "text", "thinking", "signature", "input_json", "citations", "compaction"
    assert names_in(beta.BetaRawContentBlockDelta) == {f"{name}_delta" for name in deltas}
    assert names_in(beta.BetaRawMessageStreamEvent) == {
        *("message_start", "message_delta", "message_stop"),
        *("content_block_start", "content_block_delta", "content_block_stop"),
    }
    assert beta.BetaMessageDeltaUsage.model_fields.keys() == {
        *("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "iterations"),
        *("output_tokens", "output_tokens_details"),
        *("fallback_credit", "server_tool_use"),  # These are not tokens.
    }


async def test_anthropic_s_own_blocks_go_back_as_they_came():
    blocks = [
        {"type": kind, "opaque": [kind]} for kind in ["fallback", *CARRIED_BLOCKS, "unheard_of"]
    ]
    blocks = blocks[:1] + [block for block in blocks if block["type"] != "fallback"]
    script = anthropic_stream(*([block] for block in blocks), anthropic_text("So."))
    *_, request = await first_and_next(script, "anthropic")
    assert request["messages"][1]["content"] == [*blocks, {"type": "text", "text": "So."}]


async def test_an_unknown_delta_is_refused_by_name():
    script = anthropic_stream([*anthropic_text("So."), {"type": "scent_delta"}])
    async with chat_with(script, dialect="anthropic") as (session, _):
        assert "scent_delta" in (await finish(session)).error.message


async def test_a_model_that_declined_runs_no_call_and_its_tokens_count():
    thought = [{"type": "thinking", "thinking": "Hmm.", "signature": "s"}]
    script = anthropic_stream(
        thought, anthropic_text("A"), USE, [{"type": "fallback"}], anthropic_text("B")
    )
    parts = [{"input_tokens": 100, "output_tokens": 10}, {"input_tokens": 7, "output_tokens": 3}]
    script.insert(-1, event("message_delta", delta={}, usage={"iterations": parts}))
    result, messages, request = await first_and_next(script, "anthropic")
    assert (result.text, len(messages), result.usage.input_tokens, result.usage.output_tokens) == (
        "AB",
        2,
        107,
        13,
    )
    assert [block["type"] for block in request["messages"][1]["content"]] == [
        "text",
        "fallback",
        "text",
    ]


async def test_a_block_that_is_marked_incomplete_does_not_run():
    script = anthropic_stream(USE, stop_reason="tool_use")
    script[-2] = event("content_block_stop", index=0, incomplete=True)
    assert await fate_of_the_call(script, "anthropic") == "not_executed"


async def test_a_call_from_the_provider_s_code_may_come_in_the_first_event():
    use = USE[0] | {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
    whole = {"content": [use], "stop_reason": "tool_use", "container": {"id": "box"}}
    script = [SSE, event("message_start", message=whole), event("message_stop")]
    async with chat_with(script, dialect="anthropic") as (session, provider):
        provider.dialect.check = lambda body: None
        await finish(session)
        await finish(session)
    assert [request.get("container") for request in provider.requests] == [None, "box", None]
    assert provider.requests[1]["messages"][1]["content"] == [use]


async def test_a_compaction_goes_back_with_its_summary():
    summary = {"content": "Oslo.", "encrypted_content": "sealed"}
    block = [{"type": "compaction", "content": None}, {"type": "compaction_delta", **summary}]
    *_, request = await first_and_next(anthropic_stream(block, anthropic_text("So.")), "anthropic")
    assert request["messages"][1]["content"][0] == {"type": "compaction", **summary}


STATUSES = {
    "completed": "ok",
    "incomplete": "not_executed",
    **dict.fromkeys(["failed", "cancelled"], "cut_short"),
    **dict.fromkeys(["queued", "in_progress", "unheard_of"], "unknown_ending"),
}


@pytest.mark.parametrize("status", sorted(names_in(responses.ResponseStatus) | {"unheard_of"}))
@pytest.mark.parametrize("own", sorted(names_in(responses.ResponseFunctionToolCall, "status")))
async def test_a_response_s_status_outranks_its_item_s(status, own):
    script = response(CALL | {"status": own}, status=status)
    assert await fate_of_the_call(script, "openai-responses") == STATUSES[status]


@pytest.mark.parametrize("reason", sorted(names_in(responses.response.IncompleteDetails, "reason")))
async def test_no_incomplete_response_runs_its_call(reason):
    script = response(CALL, status="incomplete", incomplete_details={"reason": reason})
    fate = await fate_of_the_call(script, "openai-responses")
    assert fate == ("filtered" if reason == "content_filter" else "not_executed")


REFUSED_ITEMS = "apply_patch_call computer_call custom_tool_call local_shell_call mcp_approval_request shell_call".split()  # noqa: SIM905
CARRIED_ITEMS = """additional_tools apply_patch_call_output clock_call clock_call_output code_interpreter_call compaction
    computer_call_output configuration_update current_time_reminder custom_tool_call_output file_search_call
    function_call_output local_shell_call_output mcp_approval_response mcp_call mcp_list_tools program program_output
    reasoning_deadline shell_call_output tool_search_call tool_search_output video_metadata_call video_read_call
    video_metadata_call_output video_read_call_output web_search_call""".split()  # noqa: SIM905


def test_the_other_members_of_responses_are_known():
    read = {"message", "reasoning", "function_call", "image_generation_call"}
    assert names_in(responses.ResponseOutputItem) == {*REFUSED_ITEMS, *CARRIED_ITEMS, *read}
    families = {
        name.removeprefix("response.").split(".")[0]
        for name in names_in(responses.ResponseStreamEvent)
    }
    assert families == {
        *("output_text", "refusal", "content_part", "output_item", "function_call_arguments"),
        *("reasoning_summary_part", "reasoning_summary_text", "reasoning_text"),
        *("completed", "incomplete", "failed", "error", "audio"),
        # These tell of progress, and the finished item has all that they said.
        *("created", "queued", "in_progress", "compaction", "custom_tool_call_input"),
        *(
            "code_interpreter_call",
            "code_interpreter_call_code",
            "file_search_call",
            "web_search_call",
        ),
        *("image_generation_call", "mcp_call", "mcp_call_arguments", "mcp_list_tools"),
        *("shell_call_command", "shell_call_output_content"),
    }
    assert responses.ResponseUsage.model_fields.keys() == {
        *(
            "input_tokens",
            "input_tokens_details",
            "output_tokens",
            "output_tokens_details",
            "total_tokens",
        )
    }


@pytest.mark.parametrize("kind", [*REFUSED_ITEMS, "tool_search_call"])
async def test_a_call_that_the_client_cannot_make_is_refused_by_name(kind):
    item = {"type": kind, "call_id": "c"} | (
        {} if kind in REFUSED_ITEMS else {"execution": "client"}
    )
    async with chat_with(response(item), dialect="openai-responses") as (session, _):
        error = (await finish(session)).error
    assert (error.cause, kind in error.message) == ("unsupported", True)


async def test_openai_s_own_items_go_back_as_they_came():
    items = [
        {"type": kind, "call_id": "c"} for kind in [*CARRIED_ITEMS, "shell_call", "unheard_of"]
    ]
    *_, request = await first_and_next(response(*items, said("So.")), "openai-responses")
    assert request["input"][1:-2] == items


ADDED = event("response.output_item.added", output_index=0, item=said("") | {"content": []})


@pytest.mark.parametrize(
    "script",
    [
        response(said("So.")),
        response(said("So."), before=[ADDED, event("response.output_text.delta", delta="S")]),
        response(before=[event("response.output_item.done", output_index=0, item=said("So."))]),
        response(before=[ADDED, event("response.output_text.done", output_index=0, text="So.")]),
    ],
)
async def test_text_may_come_without_deltas(script):
    async with chat_with(script, dialect="openai-responses") as (session, _):
        assert (await finish(session)).text == "So."


async def test_a_result_names_the_program_that_made_its_call():
    caller = {"type": "program", "caller_id": "p"}
    *_, request = await first_and_next(response(CALL | {"caller": caller}), "openai-responses")
    assert [item["caller"] for item in request["input"][1:]] == [caller, caller]


FINISH_REASONS = {
    **dict.fromkeys(["stop", "tool_calls", "function_call"], "ok"),
    "length": "not_executed",
    "content_filter": "filtered",
    "unheard_of": "unknown_ending",
}


@pytest.mark.parametrize(
    "reason", sorted(names_in(chunks.Choice, "finish_reason") | {"unheard_of"})
)
async def test_chat_s_finish_reasons(reason):
    script = [SSE, chunk(tool_calls=[PIECE]), chunk(reason), DONE]
    assert await fate_of_the_call(script, "openai-chat") == FINISH_REASONS[reason]


async def test_each_field_of_a_chat_s_delta():
    fields = {"role", "content", "refusal", "tool_calls", "function_call", "audio"}
    assert chunks.ChoiceDelta.model_fields.keys() == fields
    script = [SSE, chunk(function_call=PIECE["function"]), chunk("function_call"), DONE]
    assert await fate_of_the_call(script, "openai-chat") == "ok"
    sound = {"transcript": "So.", "data": base64.b64encode(b"12").decode()}
    other = data({"choices": [{"index": 1, "delta": {"content": "No."}}]})
    script = [SSE, chunk(audio=sound), other, chunk("stop"), DONE]
    result, messages, _ = await first_and_next(script, "openai-chat", settings={"n": 2})
    assert (result.text, messages[1].parts[1].media_type) == ("So.", "audio/pcm")


@pytest.mark.parametrize(
    ("arguments", "end", "fate"),
    [('{"a": 1}', DONE, "ok"), ("", DONE, "not_executed"), ('{"a": 1}', b"", "cut_short")],
)
async def test_a_stream_with_no_finish_reason(arguments, end, fate):
    piece = PIECE | {"function": {"name": "add", "arguments": arguments}}
    usage = data({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})
    assert (
        await fate_of_the_call([SSE, chunk(tool_calls=[piece]), usage, end], "openai-chat") == fate
    )


@pytest.mark.parametrize(
    "written", ['{"name": "add", "arguments": {"x": 1}}', '<function=add{"a"', ""]
)
async def test_the_model_hears_of_a_call_that_groq_rejected(written):
    script = [SSE, data({"error": {"code": "tool_use_failed", "failed_generation": written}})]
    assert await fate_of_the_call(script, "openai-chat") == "error"


PICTURE = base64.b64encode(png()).decode()
DRAWINGS = {
    "openai-responses": response({"type": "image_generation_call", "id": "ig", "result": PICTURE}),
    "openrouter": [
        SSE,
        chunk(
            images=[{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}]
        ),
        chunk("stop"),
    ],
}


class Signs:
    async def around_model(self, ctx, request, call_next):
        return (await call_next(request)).replace(text="Signed.")


@pytest.mark.parametrize("dialect", DRAWINGS)
@pytest.mark.parametrize("middleware", [[], [Signs()]])
async def test_a_picture_is_a_file_of_the_reply_and_the_model_sees_it_again(dialect, middleware):
    async with chat_with(DRAWINGS[dialect], dialect=dialect, agent={"middleware": middleware}) as (
        session,
        provider,
    ):
        provider.dialect.check = lambda body: None
        await finish(session)
        reply = (await session.snapshot()).messages[1]
        assert (await session.read_artifact(reply.parts[-1].artifact_id)).data == png()
        assert (reply.parts[-1].media_type, PICTURE in str(reply)) == ("image/png", False)
        await finish(session)
    assert str(provider.requests[1]).count(PICTURE) == 1
