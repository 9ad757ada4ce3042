"""Triptych: a disaggregated serving cluster for multimodal models.

The supported surface is the `triptych` command, the HTTP routes and `triptych.protos.v1`.
Every other module is internal and may change in any release.
"""

__version__ = "0.1.0"
