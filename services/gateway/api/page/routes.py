"""The status page, and the figures that it shows. It loads nothing from any other host."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from google.protobuf.json_format import MessageToDict

from triptych.services.gateway.gateway import Gateway

STATIC_DIR = Path(__file__).with_name("static")
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def add_status_page(app: FastAPI, gateway: Gateway) -> None:
    html = (STATIC_DIR / "index.html").read_text()
    app.mount("/page", StaticFiles(directory=STATIC_DIR))

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": CONTENT_SECURITY_POLICY})

    @app.get("/admin/status", include_in_schema=False)
    async def status() -> Response:
        known = gateway.known_status()
        cluster = MessageToDict(
            known, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        metrics = gateway.metrics
        names = ("prompt_tokens", "cached_tokens", "encoded_units", "reused_units")
        totals = {name: metrics.total(getattr(metrics, name)) for name in names}
        extras = {"totals": totals, "recent": list(gateway.request_log.recent)}
        return JSONResponse(cluster | extras | {"has_media": gateway.model.has_encoder})
