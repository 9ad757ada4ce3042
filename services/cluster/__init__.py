"""What should run: preflight checks, releases, rollouts and autoscaling.

It may import replica and all below that.
"""
