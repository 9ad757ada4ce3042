"""Internal: the services, their launchers and the command line.

Imports run down this list: cli; bench and client; cluster; replica; gateway; lm, encoder and store;
tokenizer; runtime; config.
"""
