"""`/openapi.json`, made from the types that the routes validate and return."""

from importlib.metadata import version
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from deployments.tokenizer.http import shapes
from deployments.tokenizer.http.fields import CheckFields, Decoding, DetokenizeFields, GenerateFields, TokenizeFields
from deployments.tokenizer.http.info import Info
from deployments.tokenizer.http.openai_fields import ChatFields, CompletionFields
from deployments.tokenizer.http.openai_responses.fields import ResponsesFields
from deployments.tokenizer.http.openai_responses.shapes import Response
from deployments.tokenizer.http.strict import Fields

ERRORS = {
    400: "A bad request",
    401: "A missing or wrong API key",
    404: "An unknown model",
    413: "A body over 4 MiB, or with too many values",
    429: "The queue is full",
    503: "The request failed or timed out",
}


class Operation(NamedTuple):
    path: str
    summary: str
    reply: type
    fields: type[Fields] | None = None


OPERATIONS = [
    Operation("/generate", "Generate text", shapes.GenerateReply, GenerateFields),
    Operation("/v1/completions", "Complete prompts, in OpenAI's shape", shapes.Completion, CompletionFields),
    Operation("/v1/chat/completions", "Answer a chat, in OpenAI's shape", shapes.ChatCompletion, ChatFields),
    Operation("/v1/responses", "Answer a chat, in the shape of OpenAI's Responses", Response, ResponsesFields),
    Operation("/v1/models", "List the served model", shapes.ModelList),
    Operation("/check", "Apply the rules to a text", shapes.Checked, CheckFields),
    Operation("/tokenize", "Text to token ids", shapes.Tokenized, TokenizeFields),
    Operation("/detokenize", "Token ids to text", shapes.Detokenized, DetokenizeFields),
    Operation("/info", "The model, the limits and the blocklist's state", Info),
    Operation("/health", "Whether the server is up", shapes.Health),
]


class RequestAwareSchema(GenerateJsonSchema):
    """Says what `Fields` drops before it validates: nulls, and fields that change nothing."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described, kind = super().model_schema(schema), schema["cls"]
        if issubclass(kind, Fields):
            properties = described["properties"]
            for name, field in kind.model_fields.items():
                if not field.is_required() and field.default is not None:
                    properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
            properties |= {name: {"description": "Accepted, and without effect."} for name in sorted(kind.harmless)}
        return described

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def openapi() -> dict[str, Any]:
    kinds = [shapes.Error, *(kind for operation in OPERATIONS for kind in (operation.reply, operation.fields) if kind)]
    references, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
        schema_generator=RequestAwareSchema,
    )

    def content(kind: type) -> dict[str, Any]:
        return {"application/json": {"schema": references[kind, "validation"]}}

    paths = {}
    for path, summary, reply, fields in OPERATIONS:
        events: dict[str, Any] = {"text/event-stream": {}} if fields and issubclass(fields, Decoding) else {}
        responses = {"200": {"description": summary, "content": content(reply) | events}}
        for status in ERRORS if fields else [503 if path == "/health" else 401]:
            responses[str(status)] = {"description": ERRORS[status], "content": content(shapes.Error)}
        body = {"requestBody": {"required": True, "content": content(fields)}} if fields else {}
        paths[path] = {"post" if fields else "get": {"summary": summary, **body, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Bridle", "version": version("bridle")},
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"key": []}],
    }
