from support.gpus import gpu  # noqa: F401  A fixture for every test here.
