"""How many replicas each pool should have. `autoscaler.py` runs three stages on an observation:

1. Estimate each pool's need, from its load (`load_needs.py`) or from the SLO (`slo_needs.py`).
2. Allocate replicas within pins, bounds and the budget of devices (`allocation.py`).
3. Stabilise, so that a brief change of need moves no replica (`stabiliser.py`).

The stages do no I/O and read no clock, so the supervisor and simulations run the same ones.
"""
