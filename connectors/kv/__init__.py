"""The KV connector: decode pulls leased blocks from prefill."""
