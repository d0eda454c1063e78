"""What `serve` answers, as types and as an OpenAPI description."""

from dataclasses import dataclass
from typing import Any

import msgspec

from fecam_cli.run.answers import Prediction, Unreadable
from fecam_cli.version import __version__

MOST_IMAGES = 256  # in one request


@dataclass(frozen=True)
class Answer(Prediction):
    """The answer for one image. Its `version` changes with every change to the classifier."""

    version: str


@dataclass(frozen=True)
class Health:
    """The server has a classifier of so many classes."""

    status: str
    classes: int


@dataclass(frozen=True)
class Refusal:
    """Why a request gets no answer."""

    error: str


def description() -> dict[str, Any]:
    """Return the OpenAPI document of the routes that are meant for programs."""
    kinds = (Answer, Unreadable, Health, Refusal, list[str])
    (answer, unreadable, health, refusal, names), schemas = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )

    def operation(summary: str, schema: object, body: object = None) -> dict[str, Any]:
        responses = {
            status: {"description": text, "content": {"application/json": {"schema": each}}}
            for status, text, each in (("200", summary, schema), ("default", "An error", refusal))
        }
        if body is None:
            return {"get": {"summary": summary, "responses": responses}}
        top = {"type": "integer", "minimum": 1, "maximum": 999_999, "default": 3}
        return {
            "post": {
                "summary": summary,
                "parameters": [{"name": "top", "in": "query", "schema": top}],
                "requestBody": {"required": True, "content": body},
                "responses": responses,
            }
        }

    def form(name: str, schema: object) -> dict[str, Any]:
        fields = {"type": "object", "properties": {name: schema}, "required": [name]}
        return {"multipart/form-data": {"schema": fields}}

    image = {"type": "string", "format": "binary"}
    images = {"type": "array", "items": image, "minItems": 1, "maxItems": MOST_IMAGES}
    one = {"application/octet-stream": {"schema": image}} | form("image", image)
    answers = {"type": "array", "items": {"oneOf": [answer, unreadable]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fecam", "version": __version__},
        "paths": {
            "/predict": operation("The answer for one image", answer, one),
            "/predict-many": operation(
                "An answer or an error for each image, in order", answers, form("images", images)
            ),
            "/classes": operation("The names of the classes", names),
            "/health": operation("Whether it can answer", health),
        },
        "components": {"schemas": schemas},
    }
