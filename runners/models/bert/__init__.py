"""BERT text embedders. It may import all of runners but other families."""
