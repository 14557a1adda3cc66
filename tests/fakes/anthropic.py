"""Anthropic's Messages protocol, with a model that binds its thinking to the conversation."""

import re

from tests.fakes.common import (
    SSE,
    Dialect,
    Refusal,
    event,
    require,
    schemas_in,
    tokens_in,
    type_of_file,
)

THINKING = ("thinking", "redacted_thinking")
# https://github.com/router-for-me/CLIProxyAPI/issues/5319
NO_PREFILL = "This model does not support assistant message prefill. The conversation must end with a user message."


def anthropic_stream(*blocks, stop_reason="end_turn", **ending):
    """Each block is a list of its opening and its deltas."""
    usage = {"input_tokens": 5, "cache_read_input_tokens": 2, "output_tokens": 1}
    frames = [SSE, event("message_start", message={"content": [], "usage": usage})]
    for index, (block, *deltas) in enumerate(blocks):
        frames.append(event("content_block_start", index=index, content_block=block))
        frames += [event("content_block_delta", index=index, delta=delta) for delta in deltas]
        frames.append(event("content_block_stop", index=index))
    delta = {"stop_reason": stop_reason, **ending}
    last = event("message_delta", delta=delta, usage={"output_tokens": 3})
    return [*frames, last + event("message_stop")]


def anthropic_text(words):
    return [{"type": "text", "text": ""}, {"type": "text_delta", "text": words}]


def prefix_of(body, count):
    """What a thinking block is bound to: the system prompt, the tools and the messages before it."""
    system = body.get("system")
    messages = [
        [message["role"], [block for block in message["content"] if block["type"] not in THINKING]]
        for message in body["messages"][:count]
    ]
    if messages and messages[-1][0] == "assistant":  # A paused reply, which goes on.
        messages.pop()
    return system[0]["text"] if isinstance(system, list) else system, body.get("tools"), messages


def check_output_schema(root):
    # https://platform.claude.com/docs/en/build-with-claude/structured-outputs/schema-rules
    # gives the rules, and not the wording. That of the first three is assumed.
    invalid = "output_config.format.schema:"
    refused = {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems"}
    for schema in schemas_in(root):
        is_closed = schema.get("type") != "object" or schema.get("additionalProperties") is False
        require(is_closed, f"{invalid} 'additionalProperties' must be false")
        found = sorted({*refused, "oneOf", "not"} & set(schema))
        require(not found, f"{invalid} {', '.join(found)} is not supported")
        is_alone = "anyOf" not in schema or not {"type", "properties"} & set(schema)
        require(is_alone, f"{invalid} 'anyOf' cannot have other keywords beside it")
    # The wording of the rest is as other clients record it.
    require(
        not (cycle := cycle_in(root, root)),
        f"{invalid} Invalid schema: Circular reference detected in schema definitions: {' -> '.join(cycle)}. Self-referencing or mutually-referencing definitions are not supported.",
    )
    # pydantic-ai 2.82.0, models/_anthropic_schema_limits.py, has the limits, and says that what
    # lies behind a $ref does not count.
    inline = list(schemas_in(root | {"$defs": {}}))
    optional = sum(len(set(s.get("properties", ())) - set(s.get("required", ()))) for s in inline)
    require(
        optional <= 24,
        f"Schemas contains too many optional parameters ({optional}), which would make grammar compilation inefficient. Reduce the number of optional parameters in your tool schemas (limit: 24).",
    )
    parameters = [each for schema in inline for each in schema.get("properties", {}).values()]
    unions = sum("anyOf" in each or isinstance(each.get("type"), list) for each in parameters)
    require(
        unions <= 16,
        f"Schemas contains too many parameters with union types ({unions} parameters with type arrays or anyOf). This causes exponential compilation cost. Reduce the number of nullable or union-typed parameters (limit: 16 parameters with unions).",
    )


def cycle_in(schema, root, path=()):
    """The names along a chain of references that comes back to one of them, if there is one."""
    for inner in schemas_in(schema | {"$defs": {}}):
        if "$ref" in inner:
            name = inner["$ref"].rpartition("/")[2]
            if name in path:
                return (*path[path.index(name) :], name)
            target = root if name == "#" else root.get("$defs", {}).get(name, {})
            if cycle := cycle_in(target, root, (*path, name)):
                return cycle
    return ()


class Anthropic(Dialect):
    path = "/v1/messages"
    model = "claude-sonnet-5-5"
    # https://platform.claude.com/docs/en/api/errors
    request_bytes = 32_000_000

    def check(self, body):
        messages = body["messages"]
        # Assumed.
        require(messages, "messages: at least one message is required")
        # Assumed: a paused reply is told from a prefill by its use of the provider's own tools.
        is_paused = any(block["type"] == "server_tool_use" for block in messages[-1]["content"])
        require(messages[-1]["role"] == "user" or is_paused, NO_PREFILL)
        self.check_schemas(body)
        self.check_pairs(messages)
        self.check_thinking(body)
        for at, message in enumerate(messages):
            # https://github.com/anthropics/claude-code/issues/6774
            require(
                message["content"],
                f"messages.{at}: all messages must have non-empty content except for the optional final assistant message",
            )
            for index, block in enumerate(message["content"]):
                self.check_block(body, at, block, f"messages.{at}.content.{index}")
        # https://github.com/earendil-works/pi/issues/102
        tokens = tokens_in([body.get("system"), messages, body.get("tools")])
        require(
            tokens <= self.context, f"prompt is too long: {tokens} tokens > {self.context} maximum"
        )

    def check_schemas(self, body):
        for at, tool in enumerate(body.get("tools", ())):
            schema = tool.get("input_schema", {"type": "object"})
            where = f"tools.{at}.custom.input_schema"
            # anthropic 2.25.0, types/tool_param.py. The wording is assumed.
            require(schema.get("type") == "object", f"{where}.type: Field required")
            # https://github.com/anthropics/claude-code/issues/5973
            require(
                not {"oneOf", "allOf", "anyOf"} & set(schema),
                f"{where}: input_schema does not support oneOf, allOf, or anyOf at the top level",
            )
            # https://github.com/anthropics/claude-code/issues/79418
            for key in schema.get("properties", ()):
                require(
                    re.fullmatch("[a-zA-Z0-9_.-]{1,64}", key),
                    f"{where}.properties: Property keys should match pattern '^[a-zA-Z0-9_.-]{{1,64}}$'",
                )
        if schema := body.get("output_config", {}).get("format", {}).get("schema"):
            check_output_schema(schema)

    def check_pairs(self, messages):
        unanswered, seen = set(), set()
        for at, message in enumerate([*messages, {"content": []}]):
            blocks = message["content"]
            results = {b["tool_use_id"] for b in blocks if b["type"] == "tool_result"}
            leading = {b.get("tool_use_id") for b in blocks[: len(unanswered)]}
            # https://github.com/anthropics/claude-code/issues/5989
            require(
                unanswered <= leading,
                f"messages.{at - 1}: `tool_use` ids were found without `tool_result` blocks immediately after: {', '.join(unanswered - leading)}. Each `tool_use` block must have a corresponding `tool_result` block in the next message.",
            )
            # https://github.com/anthropics/claude-code/issues/12692
            require(
                results <= unanswered,
                f"messages.{at}.content.0: unexpected `tool_use_id` found in `tool_result` blocks: {', '.join(results - unanswered)}. Each `tool_result` block must have a corresponding `tool_use` block in the previous message.",
            )
            made = [block["id"] for block in blocks if block["type"] == "tool_use"]
            unanswered = set(made)
            # litellm 1.114.2, litellm_core_utils/prompt_templates/factory.py
            require(
                len(unanswered - seen) == len(made),
                f"messages.{at}.content.0: `tool_use` ids must be unique",
            )
            seen |= unanswered

    def check_thinking(self, body):
        mode = body.get("thinking", {}).get("type")
        # pydantic-ai 2.82.0, profiles/anthropic.py. The wording is as other clients record it.
        require(
            mode != "disabled" or not body["model"].startswith("claude-sonnet-5-5"),
            'To turn thinking off on this model, send "thinking": {"type": "between_tools"} instead of {"type": "disabled"}.',
        )
        # https://github.com/lbjlaq/Antigravity-Manager/issues/139. It is assumed to hold only for
        # thinking with a budget, and only for the first reply of the turn under way.
        opening = None
        for at, message in enumerate(body["messages"]):
            kinds = [block["type"] for block in message["content"]]
            if message["role"] == "user" and "tool_result" not in kinds:
                opening = None
            elif message["role"] == "assistant" and kinds:
                opening = opening or (at, kinds[0])
        if mode == "enabled" and opening:
            at, kind = opening
            require(
                kind in THINKING,
                f"messages.{at}.content.0.type: Expected `thinking` or `redacted_thinking`, but found `{kind}`. When `thinking` is enabled, a final `assistant` message must start with a thinking block (preceeding the lastmost set of `tool_use` and `tool_result` blocks). We recommend you include thinking blocks from previous turns. To avoid this requirement, disable `thinking`.",
            )

    def check_block(self, body, at, block, where):
        if block["type"] == "text":
            # https://github.com/anthropics/claude-code/issues/59812
            require(block["text"], "messages: text content blocks must be non-empty")
            # https://github.com/anthropics/claude-code/issues/23369
            require(
                block["text"].strip(),
                "messages: text content blocks must contain non-whitespace text",
            )
        elif block["type"] == "tool_use":
            # litellm 1.114.2, llms/anthropic/common_utils.py
            is_valid = re.fullmatch("[a-zA-Z0-9_-]+", block["id"])
            require(
                is_valid, f"{where}.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
            )
            # anthropic 2.25.0, types/tool_use_block_param.py
            require(
                isinstance(block["input"], dict),
                f"{where}.tool_use.input: Input should be a dictionary",
            )
        elif block["type"] == "tool_result" and isinstance(block.get("content"), list):
            for index, inner in enumerate(block["content"]):
                self.check_block(body, at, inner, f"{where}.tool_result.content.{index}")
        elif block["type"] == "document":
            # https://github.com/anthropics/claude-code/issues/5174
            require(
                type_of_file(block["source"]["data"]) == "application/pdf",
                f"{where}.pdf.source.base64.data: The PDF specified was not valid.",
            )
        elif block["type"] == "image":
            encoded, claimed = block["source"]["data"], block["source"]["media_type"]
            # https://github.com/anthropics/claude-code/issues/19631, from when the limit was
            # 5 MB. Other clients have since recorded 10 MB. It counts the base64 text.
            require(
                len(encoded) <= 10485760,
                f"{where}.image.source.base64: image exceeds 10 MB maximum: {len(encoded)} bytes > 10485760 bytes",
            )
            # https://github.com/anthropics/claude-code/issues/53228
            require(found := type_of_file(encoded), "Could not process image")
            # https://github.com/vybestack/llxprt-code/issues/2130
            require(
                found == claimed,
                f"{where}.image.source.base64: The image was specified using the {claimed} media type, but the image appears to be a {found} image",
            )
        elif block["type"] in THINKING:
            # https://docs.aws.amazon.com/bedrock/latest/userguide/claude-messages-thinking-block-binding.html
            # The wording is in litellm 1.114.2, llms/anthropic/common_utils.py.
            invalid = f"{where}: Invalid `signature` in `thinking` block"
            require(
                (signature := block.get("signature", block.get("data"))) in self.issued, invalid
            )
            if (asked := self.issued[signature]) is not None:
                require(
                    prefix_of(asked, len(asked["messages"])) == prefix_of(body, at),
                    f"{invalid}. The block is bound to a different conversation.",
                )

    def too_large(self):
        # https://github.com/anthropics/anthropic-sdk-python/issues/938
        return Refusal("Request exceeds the maximum size", "request_too_large", 413)

    def error_body(self, refusal):
        error = {"type": refusal.code or "invalid_request_error", "message": refusal.message}
        return {"type": "error", "error": error}

    def stream(self, say, body):
        blocks = []
        if say.reasoning:
            blocks.append(
                [
                    {"type": "thinking", "thinking": "", "signature": ""},
                    {"type": "thinking_delta", "thinking": say.reasoning},
                    {"type": "signature_delta", "signature": self.new_id("sig")},
                ]
            )
        blocks += [anthropic_text(say.text)] if say.text else []
        for name, arguments in say.written_calls():
            opening = {"type": "tool_use", "id": self.new_id("toolu_"), "name": name, "input": {}}
            blocks.append([opening, {"type": "input_json_delta", "partial_json": arguments}])
        early = {"length": "max_tokens", "filtered": "refusal", "refusal": "refusal"}
        reason = early.get(say.finish, "tool_use" if say.calls else "end_turn")
        return anthropic_stream(*blocks, stop_reason=reason)
