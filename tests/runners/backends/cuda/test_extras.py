"""Holds the doubles of the optional libraries to their source, where those are installed.

The source is only parsed, since the libraries need a GPU to be imported.
"""

import ast
import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.gpu_libraries import BatchDecodeWithPagedKVCacheWrapper as Wrapper
from support.gpu_libraries import chunk_gated_delta_rule


@pytest.mark.parametrize(
    ("package", "file", "path", "double"),
    [
        ("flashinfer", "decode.py", [Wrapper.__name__, "__init__"], Wrapper.__init__),
        ("flashinfer", "decode.py", [Wrapper.__name__, "_plan_impl"], Wrapper.plan),
        ("flashinfer", "decode.py", [Wrapper.__name__, "run"], Wrapper.run),
        (
            "fla",
            "ops/gated_delta_rule/chunk.py",
            ["chunk_gated_delta_rule"],
            chunk_gated_delta_rule,
        ),
    ],
)
def test_a_double_takes_the_librarys_arguments(package, file, path, double):
    if not (spec := find_spec(package)):
        pytest.skip(f"{package} is not installed")
    node = ast.parse(Path(next(iter(spec.submodule_search_locations)), file).read_text())
    for name in path:  # The last of a name is the one after its overloads.
        node = [child for child in node.body if getattr(child, "name", "") == name][-1]
    theirs, ours = [a.arg for a in node.args.args], inspect.getfullargspec(double)
    assert theirs[: len(ours.args)] == ours.args
    assert len(theirs) - len(node.args.defaults) <= len(ours.args)
    assert set(ours.kwonlyargs) <= {*theirs, *(a.arg for a in node.args.kwonlyargs)}
