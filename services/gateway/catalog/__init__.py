"""The models that a gateway serves. The catalog has a slot for each, which holds its versions."""
