"""Triptych is not on PyPI, so pip would take its name for a stranger's package."""

import re

import pytest

from support.processes import ROOT

PLACES = ("*.md", "Makefile", "*.toml", ".ci/*")
FOLDERS = ("connectors", "deploy", "docs", "protos", "runners", "services")
# The name with extras, or as an installer's argument. `NAME @ URL` asks no index.
BY_NAME = re.compile(
    r"""(?<![\w./-])triptych(-client)?\[[\w, -]+\](?!\ ?@)
    | \b(pip[3x]?\ install|uv\ (add|tool\ install)|poetry\ add)\ ([^\n`&;|\#]*\ )?
      ['"]?triptych(-client)?(?![\w/-]|\.\w|(\[.*\])?\ ?@)""",
    re.VERBOSE | re.IGNORECASE,
)


@pytest.mark.parametrize(
    ("text", "is_by_name"),
    [
        ("pip install triptych", True),
        ("pip install -U ray 'triptych==1.0'", True),
        ("pip install triptych-client", True),
        ("pip install 'triptych-client[numpy] @ git+file:///source'", False),
        ("the extra `triptych[fla]`", True),
        ("pip install '.[nixl]' && triptych doctor", False),
        ("pip install ./triptych triptych-1.0-py3-none-any.whl", False),
        ("pip install 'triptych[nixl] @ file:///source'", False),
    ],
)
def test_the_pattern(text, is_by_name):
    assert bool(BY_NAME.search(text)) == is_by_name


def test_nothing_tells_users_to_install_triptych_by_name():
    patterns = (*PLACES, *(f"{folder}/**/*" for folder in FOLDERS))
    paths = {path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()}
    sources = [path for path in paths if path.suffix not in (".pyc", ".so")]
    assert ROOT / "README.md" in sources
    hints = {str(path): BY_NAME.search(path.read_text("utf-8", "ignore")) for path in sources}
    assert {path: found[0] for path, found in hints.items() if found} == {}
