"""The OpenAPI schemas of /v1/predict, and the page at /docs, which needs no network."""

from typing import Any, TypeAlias

import msgspec

from redan.report.document import Block, Command, Document, Facts, Section, TextTable
from redan.service.rows import PassThroughId, RequestBody
from redan.service.settings import ServiceSettings

# A part of an OpenAPI document, as FastAPI types it.
Schema: TypeAlias = dict[str, Any]

_REFUSALS = {
    400: "The body is not JSON.",
    401: "The API key is missing or wrong.",
    403: "The service has no API keys, and was not addressed as localhost.",
    413: "Too many bytes or rows.",
    422: "An unknown feature, a value of the wrong kind, or a row that the model cannot score.",
    429: "The client is over its rate. Retry-After says how long to wait.",
    503: "The service is busy, or its model is damaged.",
}


def _json_content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _json_object(name: str, schema: Schema, **optional: Schema) -> Schema:
    return _json_content({"type": "object", "properties": {name: schema, **optional}, "required": [name]})


def _array_of(kind: str | list[str], description: str) -> Schema:
    return {"type": "array", "items": {"type": kind}, "description": description}


PREDICT_REQUEST = {
    "requestBody": {"required": True}
    | _json_content(msgspec.json.schema_components([RequestBody])[1]["RequestBody"])
}
PREDICT_RESPONSES: dict[int | str, Schema] = {
    200: {"description": "One verdict a row."}
    | _json_object(
        "flagged",
        _array_of(["boolean", "null"], "Null only for the bad rows of a partial request."),
        id=msgspec.json.schema(PassThroughId),
        errors=_array_of("object", "For a partial request: each bad `row`, and its `detail`."),
        scores=_array_of(["number", "null"], "For the operator's key alone."),
    ),
    **{
        status: {"description": why} | _json_object("detail", {"type": "string"})
        for status, why in _REFUSALS.items()
    },
}


def document(openapi: Schema, settings: ServiceSettings) -> Document:
    """The page for the `openapi` document and the limits in `settings`.

    Anyone may read it, so it says nothing of the model or the guard.
    """
    routes = [
        (f"{method.upper()} {path}", operation["description"])
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
    ]
    key = ["-H", "Authorization: Bearer KEY"] if settings.keys.clients else []
    limits = f"{settings.rows_per_request:,} rows and {settings.max_bytes:,} bytes a request"
    lead: list[Block] = [
        TextTable(
            ("Route", "Answer"), [*routes, ("GET /openapi.json", "This interface, for code generators.")]
        ),
        Facts([("Rows", str(RequestBody.__doc__)), ("Limits", limits)]),
        Command(["curl", *key, "--json", '{"rows": [{"FEATURE": 1}]}', "URL/v1/predict"], "Ask about a row"),
    ]
    refusals = TextTable(("Status", "Cause"), [(str(status), why) for status, why in _REFUSALS.items()])
    verdict = "Send rows of features, and learn which are flagged as malicious."
    return Document("A Redan service", verdict, lead, [Section("Refusals", [refusals])])
