"""What the service says about itself: its OpenAPI schemas, and a page that needs no network."""

from typing import Any

import msgspec

from redan.report.document import Block, Command, Document, Facts, Section, Table
from redan.service.rows import Body
from redan.service.settings import ServiceSettings

_REFUSALS = {
    400: "The body is not JSON.",
    401: "The API key is missing or wrong.",
    403: "The service has no API keys, and was not addressed as localhost.",
    413: "Too many bytes or rows.",
    422: "An unknown feature, a value of the wrong kind, or a row that the model cannot score.",
    429: "The client is over its rate. Retry-After says how long to wait.",
    503: "The service is busy, or its model is damaged.",
}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


def _object(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return _json({"type": "object", "properties": {name: schema}, "required": [name]})


BODY = {"requestBody": {"required": True} | _json(msgspec.json.schema_components([Body])[1]["Body"])}
ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"description": "One verdict a row."}
    | _object("flagged", {"type": "array", "items": {"type": "boolean"}}),
    **{
        status: {"description": why} | _object("detail", {"type": "string"})
        for status, why in _REFUSALS.items()
    },
}


def document(openapi: dict[str, Any], settings: ServiceSettings) -> Document:
    """Anyone may read it, so it says nothing of the model or the guard."""
    routes = [
        (f"{method.upper()} {path}", operation["description"])
        for path, operations in openapi["paths"].items()
        for method, operation in operations.items()
    ]
    key = ["-H", "Authorization: Bearer KEY"] if settings.keys.clients else []
    limits = f"{settings.most_rows:,} rows and {settings.max_bytes:,} bytes a request"
    lead: list[Block] = [
        Table(("Route", "Answer"), [*routes, ("GET /openapi.json", "This interface, for code generators.")]),
        Facts([("Rows", str(Body.__doc__)), ("Limits", limits)]),
        Command(["curl", *key, "--json", '{"rows": [{"FEATURE": 1}]}', "URL/v1/predict"], "Ask about a row"),
    ]
    refusals = Table(("Status", "Cause"), [(str(status), why) for status, why in _REFUSALS.items()])
    verdict = "Send rows of features, and learn which are flagged as malicious."
    return Document("A Redan service", verdict, lead, [Section("Refusals", [refusals])])
