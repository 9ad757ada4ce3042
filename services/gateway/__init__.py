"""The gateway: takes clients' requests and leads them through the pools.

It may import lm, tokenizer, runtime and config. Within it, imports run down this list: service.py,
api, gateway.py, call.py, served_model.py, tasks, pipeline, routing, then prompt, output and media,
observability, request.
"""
