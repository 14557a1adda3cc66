"""OpenAI's Responses protocol."""

import itertools
import re

from tests.fakes import openai_schemas
from tests.fakes.common import SSE, Dialect, event, require, split_data_url, tokens_in, type_of_file

# openai 3.76.1, types/responses/response_create_params.py
PARAMETERS = """access_programs background background_options context_management conversation image
include input instructions max_output_tokens max_tool_calls metadata model moderation
parallel_tool_calls previous_response_id prompt prompt_cache_key prompt_cache_options
prompt_cache_retention reasoning safety_identifier service_tier storage_routing store stream
stream_options temperature text tool_choice tools top_logprobs top_p truncation user"""


class Responses(Dialect):
    path = "/v1/responses"
    model = "gpt-6-luna"
    request_bytes = openai_schemas.REQUEST_BYTES

    def __init__(self, **limits):
        super().__init__(**limits)
        # The id of each item that it has sent, and that of the reasoning just before it.
        self.reasoning_before = {}

    def check(self, body):
        for name in body:
            require(
                name in PARAMETERS.split(), f"Unknown parameter: '{name}'.", "unknown_parameter"
            )
        # https://github.com/vectorize-io/hindsight/issues/58
        require(
            (limit := body.get("max_output_tokens", 16)) >= 16,
            f"Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16, but got {limit} instead.",
            "integer_below_min_value",
        )
        for tool in (tool for tool in body.get("tools", ()) if tool["type"] == "function"):
            # openai 3.76.1, types/responses/function_tool_param.py
            require("name" in tool, "Missing required parameter: 'tools[0].name'.")
            is_older = not re.match("gpt-[5-9]", body["model"])
            openai_schemas.check_function(tool, plain_root=is_older)
        if "schema" in (shape := body.get("text", {}).get("format", {})):
            openai_schemas.check_format(shape)
        self.check_pairs(body["input"])
        self.check_reasoning(body)
        for item in body["input"]:
            if item.get("role") == "user":
                self.check_files(item["content"])
            elif isinstance(item.get("output"), list):
                self.check_files(item["output"])
        # https://github.com/the-open-agent/openagent/issues/2344. The server
        # begins a stream with a 200 and says it in an `error` event:
        # https://github.com/maximhq/bifrost/issues/4413
        require(
            tokens_in([body.get("instructions"), body["input"], body.get("tools")]) <= self.context,
            "Your input exceeds the context window of this model. Please adjust your input and try again.",
            "context_length_exceeded",
            status=200,
        )

    def check_pairs(self, items):
        calls = [item for item in items if item.get("type") == "function_call"]
        made = {call["call_id"] for call in calls}
        answered = {item["call_id"] for item in items if item.get("type") == "function_call_output"}
        # https://github.com/bytedance/trae-agent/issues/245
        require(
            made <= answered,
            f"No tool output found for function call {', '.join(made - answered)}.",
        )
        # https://github.com/vercel/ai/issues/8216
        require(
            answered <= made,
            f"No tool call found for function call output with call_id {', '.join(answered - made)}.",
        )
        for call in calls:
            # https://github.com/decolua/9router/issues/393
            openai_schemas.check_length(call["call_id"], 64, "input[1].call_id")
            openai_schemas.check_name(call["name"])

    def check_reasoning(self, body):
        ids = {item.get("id") for item in body["input"]}
        for item, following in itertools.pairwise([*body["input"], {}]):
            # https://github.com/cline/cline/issues/12242
            needed = self.reasoning_before.get(item.get("id"))
            require(
                needed is None or needed in ids,
                f"Item '{item.get('id')}' of type '{item.get('type')}' was provided without its required 'reasoning' item: '{needed}'.",
            )
            if item.get("type") != "reasoning":
                continue
            # https://github.com/can1357/oh-my-pi/issues/41
            require(
                item.get("encrypted_content"),
                f"Item with id '{item['id']}' not found. Items are not persisted when `store` is set to false. Try again with `store` set to true, or remove this item from your input.",
                status=404,
            )
            # https://github.com/smallmain/vscode-unify-chat-provider/issues/178, and for the code
            # https://github.com/openai/codex/issues/8145
            require(
                item["encrypted_content"] in self.issued,
                f"The encrypted content for item {item['id']} could not be verified. Reason: Encrypted content could not be decrypted or parsed.",
                "invalid_encrypted_content",
            )
            # https://github.com/continuedev/continue/issues/8933
            require(
                following.get("type") in ("reasoning", "message", "function_call"),
                f"Item '{item['id']}' of type 'reasoning' was provided without its required following item.",
            )

    def check_files(self, parts):
        for part in parts:
            if url := part.get("image_url"):
                # https://github.com/anomalyco/opencode/issues/4781. The code is in openai 3.76.1,
                # types/responses/response_error.py.
                require(
                    type_of_file(split_data_url(url)[1]),
                    "The image data you provided does not represent a valid image. Please check your input and try again with one of the supported image formats: ['image/jpeg', 'image/png', 'image/gif', 'image/webp'].",
                    "invalid_image",
                )
            elif url := part.get("file_data"):
                # Assumed. Other clients look for these words, but no report was found to cite.
                require(
                    type_of_file(split_data_url(url)[1]),
                    "The file you uploaded is badly formatted or corrupted. Please fix the file and try again.",
                    "invalid_file",
                )

    def stream(self, say, body):
        yield SSE + event("response.created", response={"status": "in_progress", "error": None})
        reasoning_id = None
        for index, (item, deltas) in enumerate(self.items(say)):
            self.reasoning_before[item["id"]] = reasoning_id
            reasoning_id = item["id"] if item["type"] == "reasoning" else reasoning_id
            opening = {key: item[key] for key in ("id", "type", "name", "call_id") if key in item}
            opening |= {"arguments": ""} if "arguments" in item else {}
            yield event("response.output_item.added", output_index=index, item=opening)
            for kind, delta in deltas:
                yield event(f"response.{kind}.delta", output_index=index, delta=delta)
            if not (say.finish and item["type"] == "function_call"):
                yield event("response.output_item.done", output_index=index, item=item)
        reason = {"length": "max_output_tokens", "filtered": "content_filter"}.get(say.finish)
        if say.finish == "refusal" and not say.text:
            reason = "content_filter"
        status = "incomplete" if reason else "completed"
        usage = {"input_tokens": tokens_in(body["input"]), "output_tokens": 5}
        ending = {
            "status": status,
            "usage": usage,
            "incomplete_details": reason and {"reason": reason},
        }
        yield event(f"response.{status}", response=ending)

    def items(self, say):
        if say.reasoning:
            summary = [{"type": "summary_text", "text": say.reasoning}]
            item = {"id": self.new_id("rs_"), "type": "reasoning", "summary": summary}
            sealed = item | {"encrypted_content": self.new_id("gAAAA")}
            yield sealed, [("reasoning_summary_text", say.reasoning)]
        if say.text:
            kind = "refusal" if say.finish == "refusal" else "output_text"
            content = [{"type": "output_text", "text": say.text, "annotations": []}]
            item = {"id": self.new_id("msg_"), "type": "message", "role": "assistant"}
            yield item | {"content": content, "phase": "final_answer"}, [(kind, say.text)]
        for name, arguments in say.written_calls():
            item = {"id": self.new_id("fc_"), "type": "function_call", "name": name}
            item |= {"call_id": self.new_id("call_"), "arguments": arguments}
            yield item, [("function_call_arguments", arguments)]
