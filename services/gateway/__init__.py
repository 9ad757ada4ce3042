"""The gateway: takes clients' requests and leads them through the pools.

A protocol in api/ begins a call (call.py). The call finds its model in the catalog (catalog/), and
runs one of the registry's tasks (tasks/), which drives the replicas (pipeline/).
"""
