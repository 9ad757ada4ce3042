"""The gateway: takes clients' requests and leads them through the pools."""
