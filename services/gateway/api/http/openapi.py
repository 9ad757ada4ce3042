"""Writes /openapi.json from the route table, and from the very types that read the bodies."""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from triptych import __version__
from triptych.services.gateway.api.http.bodies import Json
from triptych.services.gateway.api.http.routes import Routes


def describe(app: FastAPI, routes: Routes) -> Json:
    """The app's own routes give the GET paths. Responses are described only by their summaries."""
    document = get_openapi(title="Triptych", version=__version__, routes=app.routes)
    bodies = dict.fromkeys(route.body for route in routes.values())
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])
    components["securitySchemes"] = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    document["security"] = [{"bearer": []}, {"header": []}, {}]
    for path, route in routes.items():
        document["paths"][path] = {
            "post": {
                "summary": route.summary,
                "requestBody": {
                    "required": True,
                    "content": {route.media_type: {"schema": references[route.body, "validation"]}},
                },
                "responses": {
                    "200": {"description": route.summary},
                    "default": {"description": "An error"},
                },
            }
        }
    return document
