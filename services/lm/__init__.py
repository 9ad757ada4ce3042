"""The LM service, which plays prefill, decode or both."""
