"""Validated request types, errors and admission. It imports no other folder of the gateway."""
