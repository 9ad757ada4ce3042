"""The status page, and the figures that it shows. It loads nothing from any other host."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from google.protobuf.json_format import MessageToDict
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from triptych.runners.interface.media import Modality
from triptych.services.gateway.api.page.preview import Previewer
from triptych.services.gateway.gateway import Gateway
from triptych.services.gateway.observability.metrics import TIERS
from triptych.services.gateway.request.errors import RequestError, invalid

STATIC_DIR = Path(__file__).with_name("static")
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data: blob:; media-src blob:; frame-ancestors 'none'"
)


class _RevalidatedFiles(StaticFiles):
    """Static files that a browser checks at each load, so that an upgrade mixes no versions."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["cache-control"] = "no-cache"
        return response


def _offer(gateway: Gateway, authorization: str) -> dict[str, object]:
    """Lists the models that a caller may try. Their names are only for a caller who may call."""
    tenants = gateway.calls.tenants
    try:
        tenant = tenants.authorize(authorization)
    except RequestError:
        tenant = None
    models = []
    for key, version in gateway.models.view(tenant.models if tenant else None).current().items():
        info = version.info()
        model = {"key": key, "tasks": list(info.tasks), "modalities": list(info.modalities)}
        if tenant:
            model["name"] = info.name
        models.append(model)
    return {"models": models, "needs_key": tenants.needs_key, "authorized": tenant is not None}


def add_status_page(app: FastAPI, gateway: Gateway) -> None:
    html = (STATIC_DIR / "index.html").read_text()
    previewer = Previewer()

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": CONTENT_SECURITY_POLICY})

    @app.get("/page/model", include_in_schema=False)
    async def model(request: Request) -> Response:
        """Like all under /page, this needs no key, so the page can lay out its box at once."""
        return JSONResponse(_offer(gateway, request.headers.get("authorization", "")))

    @app.post("/preview", include_in_schema=False)
    async def preview(request: Request) -> Response:
        """This decodes a user's file, so it is outside /page, where it needs the API key."""
        versions = gateway.models.current().values()
        if all(Modality.IMAGE not in version.info().modalities for version in versions):
            raise invalid("", "this model takes no pictures")
        try:
            return JSONResponse(
                await previewer.preview(request.stream(), gateway.calls.intake.limits)
            )
        except ClientDisconnect:
            return Response(status_code=400)

    @app.get("/admin/status", include_in_schema=False)
    async def status() -> Response:
        cluster = MessageToDict(
            gateway.known_status(),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
        )
        metrics = gateway.models.metrics().values()
        names = ("prompt_tokens", "cached_tokens", "encoded_units", "reused_units")
        extras = {
            "totals": {name: sum(m.total(getattr(m, name)) for m in metrics) for name in names},
            "tiers": {t: sum(m.total(m.tier_tokens.labels(t)) for m in metrics) for t in TIERS},
            "recent": list(gateway.request_log.recent),
            "has_media": any(version.has_encoder for version in gateway.models.current().values()),
        }
        return JSONResponse(cluster | extras)

    app.mount("/page", _RevalidatedFiles(directory=STATIC_DIR))  # Last, or it would hide a route.
