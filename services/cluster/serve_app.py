"""The import path that installed Helm charts name for the Ray Serve application."""

from triptych.services.cluster.ray.serve_app import app

__all__ = ["app"]
