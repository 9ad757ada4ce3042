"""Times every family, checkpoint format and task, beside peers and the machine's limit."""
