"""Internal: how embeddings and KV blocks move between services. It may import protos."""
