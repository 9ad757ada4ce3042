"""The chart's ways in from outside: the Ingress, and Gateway API's routes."""

import httpx

from support.chart import EVERYTHING, render, render_all
from triptych.services.gateway.api.routes import POST_ROUTES


def test_the_ingress_passes_streams_uploads_and_grpc():
    hosts = {"host": "a.example", "grpcHost": "g.example", "tlsSecret": "public"}
    own = {"nginx.ingress.kubernetes.io/proxy-send-timeout": "7"}
    config = {"limits": {"request_seconds": 7200}}
    values = {"ingress": hosts | {"annotations": own}, "config": config}
    values["tls"] = {"existingSecret": "inner"}
    found = {}
    for ingress in (o for o in render_all(values) if o["kind"] == "Ingress"):
        settings = {k.partition("/")[2]: v for k, v in ingress["metadata"]["annotations"].items()}
        assert settings["proxy-buffering"] == settings["proxy-request-buffering"] == "off"
        assert (settings["proxy-body-size"], settings["proxy-send-timeout"]) == ("0", "7")
        assert int(settings["proxy-read-timeout"]) > 7200
        [rule] = ingress["spec"]["rules"]
        assert ingress["spec"]["tls"] == [{"hosts": [rule["host"]], "secretName": "public"}]
        port = rule["http"]["paths"][0]["backend"]["service"]["port"]["name"]
        found[rule["host"]] = (port, settings["backend-protocol"])
    assert found == {"a.example": ("http", "HTTPS"), "g.example": ("grpc", "GRPCS")}


def test_the_routes_reach_the_services_ports_and_cut_no_stream():
    objects = render(EVERYTHING)
    ports = {port["name"]: port["port"] for port in objects["Service"]["spec"]["ports"]}
    for name, port in ports.items():
        for rule in objects[f"{name.upper()}Route"]["spec"]["rules"]:
            assert rule["backendRefs"] == [{"name": "demo-triptych", "port": port}]
            assert rule.get("timeouts") == ({"request": "0s"} if name == "http" else None)
    assert render().keys().isdisjoint({"HTTPRoute", "GRPCRoute", "Ingress"})


def passes(matches, path):
    """Matches a path as Kubernetes does: a prefix by whole segments."""
    return any(
        path == own or (kind in ("Prefix", "PathPrefix") and path.startswith(own.rstrip("/") + "/"))
        for kind, own in matches
    )


def test_every_route_but_the_metrics_is_reached_from_outside(cluster):
    objects = {
        (o["kind"], o["metadata"]["name"]): o["spec"] for o in render_all(EVERYTHING) if "spec" in o
    }
    [rule] = objects["Ingress", "demo-triptych-http"]["rules"]
    of_ingress = [(path["pathType"], path["path"]) for path in rule["http"]["paths"]]
    rules = objects["HTTPRoute", "demo-triptych"]["rules"]
    of_route = [(m["path"]["type"], m["path"]["value"]) for rule in rules for m in rule["matches"]]
    described = httpx.get(f"{cluster.url}/openapi.json").json()["paths"]
    of_page = ("/page/main.js", "/page/model", "/preview", "/admin/status")
    paths = {*described, *POST_ROUTES, *of_page, "/%6detrics"}
    for matches in (of_ingress, of_route):
        kept_inside = {path for path in paths if not passes(matches, path)}
        assert kept_inside == {"/metrics", "/%6detrics"}, "see templates/_paths.tpl"
    [rule] = objects["Ingress", "demo-triptych-grpc"]["rules"]
    of_grpc = [(path["pathType"], path["path"]) for path in rule["http"]["paths"]]
    assert passes(of_grpc, "/triptych.v1.Inference/Generate")
