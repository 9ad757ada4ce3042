"""Calls into AWS's Neuron SDK, and what that can serve. It imports no other back end."""
