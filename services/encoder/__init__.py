"""The encoder service: media units in, embeddings to the EC connector."""
