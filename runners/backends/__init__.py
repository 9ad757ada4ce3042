"""The kernel interface, the paged KV layout, and a back end for each kind of device.

It may import loading and interface.
"""
