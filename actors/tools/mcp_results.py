"""An MCP tool's result as a model reads it. A faulty block costs only itself."""

import base64
import contextlib
import json
from typing import Any

from cellkeep.actors.tools.file_results import ToolResult
from cellkeep.store_sqlite.values import codec, file_types
from cellkeep.store_sqlite.values.errors import ToolError

Block = dict[str, Any]


def read(result: Block, largest_file: int) -> Any:
    content = result.get("content") or []
    given = content if isinstance(content, list) else [content]
    blocks = [each if isinstance(each, dict) else {"type": "text", "text": each} for each in given]
    files = [_file_in(block, largest_file) for block in blocks]
    value = _value_of(blocks, files, result.get("structuredContent"))
    if result.get("isError"):
        raise ToolError(value if isinstance(value, str) else codec.to_text(value))
    return ToolResult(value, list(filter(None, files))) if any(files) else value


def _about(block: Block) -> Block:
    return resource if isinstance(resource := block.get("resource"), dict) else block


def _encoded(block: Block) -> str:
    return data if isinstance(data := block.get("data") or _about(block).get("blob"), str) else ""


def _file_in(block: Block, largest: int) -> Block | None:
    """A picture or a PDF, which are the files that models take."""
    with contextlib.suppress(ValueError):
        data = base64.b64decode(_encoded(block))
        if len(data) <= largest and (media_type := file_types.by_signature(data)):
            return {"data": data, "media_type": media_type}
    return None


def _value_of(blocks: list[Block], files: list[Block | None], structured: Any) -> Any:
    """The result's text, its structured content, or both where they say different things."""
    texts = list(map(_as_text, blocks, files))
    text = "\n".join(texts)
    if structured is None or not text:
        return text or structured
    if any(data in codec.to_text(structured) for data in filter(None, map(_encoded, blocks))):
        return text
    # Servers repeat their structured content as text, and wrap a bare value in "result".
    parsed = [_parsed(each) for each in texts]
    repeats = [text, texts, parsed, *parsed[:1]] if len(texts) == 1 else [texts, parsed]
    if any(structured in (repeat, {"result": repeat}) for repeat in repeats):
        return text
    return {"text": text, "structured_content": structured}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _as_text(block: Block, file: Block | None) -> str:
    kind, about = block.get("type"), _about(block)
    if kind == "text":
        return text if isinstance(text := block.get("text", ""), str) else codec.to_text(text)
    if kind == "image" and file:
        return f"[An image, {file['media_type']}]"
    fields = {name: name for name in ("uri", "name", "title", "description")}
    fields["mimeType"] = "mime_type"
    known = ", ".join(
        f"{label}: {about[name]}" for name, label in fields.items() if about.get(name)
    )
    if kind == "resource_link":
        return f"[A link to a resource. {known}]"
    if isinstance(text := about.get("text"), str):
        return f"[A resource. {known}]\n{text}"
    return f"[A resource. {known}]" if file else f"[{kind} content, which is not shown. {known}]"
