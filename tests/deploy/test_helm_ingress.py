"""The chart's ways in from outside: the Ingress, and Gateway API's routes."""

from support.chart import EVERYTHING, render, render_all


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
        [rule] = objects[f"{name.upper()}Route"]["spec"]["rules"]
        assert rule["backendRefs"] == [{"name": "demo-triptych", "port": port}]
    assert objects["HTTPRoute"]["spec"]["rules"][0]["timeouts"] == {"request": "0s"}
    assert render().keys().isdisjoint({"HTTPRoute", "GRPCRoute", "Ingress"})
