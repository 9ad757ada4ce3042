"""Scores pairs of a query and a document, as each kind of model does."""
