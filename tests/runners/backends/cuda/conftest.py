from importlib.util import find_spec

from support.gpus import gpu  # noqa: F401  A fixture for every test here.

collect_ignore_glob = [] if find_spec("triton") else ["test_*"]  # Triton is for Linux.
