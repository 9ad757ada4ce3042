"""The status page, and the figures that it shows. It loads nothing from any other host."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from google.protobuf.json_format import MessageToDict

from triptych.services.gateway.gateway import Gateway

FOLDER = Path(__file__).with_name("static")
POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def add_status_page(app: FastAPI, gateway: Gateway) -> None:
    html = (FOLDER / "index.html").read_text()
    app.mount("/page", StaticFiles(directory=FOLDER))

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": POLICY})

    @app.get("/admin/status")
    async def status() -> Response:
        cluster = MessageToDict(
            gateway.known_status(),
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
        )
        metrics = gateway.metrics
        names = ("prompt_tokens", "cached_tokens", "encoded_units", "reused_units")
        totals = {name: metrics.total(getattr(metrics, name)) for name in names}
        extras = {"totals": totals, "recent": list(gateway.history.recent)}
        return JSONResponse(cluster | extras | {"has_media": gateway.model.has_encoder})
