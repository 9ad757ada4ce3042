"""Reads the messages of /v1/messages. What a block says beside its content becomes text too."""

import json
from typing import Annotated, Any, Literal

from triptych.protos.v1 import inference_pb2 as api
from triptych.services.gateway.api.http import parts
from triptych.services.gateway.api.http.bodies import OpenModel, text_as, widened
from triptych.services.gateway.request.errors import invalid

# What a tool's result starts with, by its status.
STATUS_LABELS = {"failed": "Error:", "running": "Still running:"}


class Source(OpenModel):
    """Where an image or a document is."""

    type: Literal["base64", "url", "text", "content", "file"]
    data: str = ""
    url: str = ""
    file_id: str = ""
    content: "Contents" = []


class Transformations(OpenModel):
    # The other value asks for a refusal rather than a resize, and most models resize every picture.
    oversized_image: Literal["downsize"] = "downsize"


class Content(OpenModel):
    """A block that a tool's result may hold too."""

    type: Literal["text", "image", "document", "search_result", "tool_reference"]
    text: str = ""
    source: Source | str | None = None  # A search result's is a string.
    title: str = ""
    context: str = ""
    content: "Contents" = []
    tool_name: str = ""
    transformations: Transformations | None = None

    def to_parts(self, path: str) -> list[api.Part]:
        if self.type == "text":
            return [api.Part(text=self.text)]
        if self.type == "tool_reference":
            return [api.Part(text=f"The tool {self.tool_name} is available.\n")]
        labels = {"Title": self.title, "Context": self.context}
        if self.type == "search_result" and isinstance(self.source, str):
            labels["Source"] = self.source
            body = all_parts(self.content, f"{path}.content")
        else:
            body = self._file_parts(f"{path}.source")
        heading = "".join(f"{label}: {text}\n" for label, text in labels.items() if text)
        return [api.Part(text=heading), *body] if heading else body

    def _file_parts(self, path: str) -> list[api.Part]:
        source = self.source
        if not isinstance(source, Source):
            raise invalid(path, "must be an object")
        if source.type == "file":
            return [parts.picture_part(parts.stored_url(source.file_id))]
        if source.type == "text":
            return [api.Part(text=source.data)]
        if source.type == "content":
            return all_parts(source.content, f"{path}.content")
        return [parts.picture_part(source.url or parts.as_data_url(source.data))]


Contents = Annotated[list[Content], widened(text_as("text"), list[Content] | str)]


def all_parts(blocks: list[Content], path: str) -> list[api.Part]:
    return [part for i, block in enumerate(blocks) for part in block.to_parts(f"{path}[{i}]")]


class ToolReference(OpenModel):
    type: Literal["tool_reference"]
    name: str


class Block(Content):
    type: Literal[
        "text",
        "image",
        "document",
        "search_result",
        "tool_use",
        "tool_result",
        "tool_addition",
        "tool_removal",
        "thinking",
        "redacted_thinking",
    ]  # type: ignore[assignment]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"
    tool: ToolReference | None = None  # The one that is added or removed.

    def to_result(self, path: str) -> api.Message:
        result = api.Message(role="tool", tool_call_id=self.tool_use_id)
        if label := STATUS_LABELS.get("failed" if self.is_error else self.status):
            result.content.add(text=label)
        result.content.extend(all_parts(self.content, f"{path}.content"))
        return result


class TurnConfig(OpenModel):
    effort: str = ""


class Message(OpenModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], widened(text_as("text"), list[Block] | str)] = []
    # These two are for a system message.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    def to_messages(self, path: str) -> list[api.Message]:
        """Tools' results come as blocks of a user's message, and become messages before it."""
        if "content" not in self.model_fields_set and self.role != "system":
            raise invalid(f"{path}.content", "is required")
        results = []
        own = api.Message(role=self.role)
        for index, block in enumerate(self.content):
            place = f"{path}.content[{index}]"
            if block.type == "tool_result":
                results.append(block.to_result(place))
            elif block.type == "tool_use":
                own.tool_calls.add(id=block.id, name=block.name, arguments=json.dumps(block.input))
            elif block.type in ("thinking", "redacted_thinking"):
                own.reasoning += block.thinking
            elif block.type not in ("tool_addition", "tool_removal"):
                own.content.extend(block.to_parts(place))
        if not own.content and (results or self.role == "system"):
            return results
        return [*results, own]
