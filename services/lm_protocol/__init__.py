"""What the gateway and an LM replica both know: the messages of lm.proto, and block hashes."""
