"""The client, installed without the server from deploy/pkg/client."""

import ast
import os
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from support.checkout import SECRET, copy_checkout, plant_secrets
from support.cluster import question, tokens_of
from support.processes import ROOT
from support.tiny import picture, to_bytes
from triptych.services.client.clients import LOCAL_GATEWAY
from triptych.services.config.settings import GRPC_PORT, LOOPBACK

FOLDER = "deploy/pkg/client"
PROJECT = tomllib.loads((ROOT / FOLDER / "pyproject.toml").read_text())["project"]
# Without PYTHONPATH, which may lead to the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ENVIRONMENT |= {"CC": "absent", "CXX": "absent"}

PROGRAM = """
import asyncio, sys
from pathlib import Path
from triptych import *

address, file = sys.argv[1], Path(sys.argv[2])
options = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
with Client(address) as client:
    tokens = list(client.generate([file], **options).choices[0].token_ids)
    pieces = client.stream(client.encode([file]), **options)
    assert [t for piece in pieces for choice in piece.choices for t in choice.token_ids] == tokens
    try:
        client.generate([b"not a picture"])
    except InvalidRequestError as error:
        print(error.code)
    try:
        client.encode([file], embeddings=True)
    except ImportError as error:
        print(error)
try:
    from triptych import GenerateStage
except ImportError as error:
    print(error)

async def main():
    async with AsyncClient(address) as client:
        print(list((await client.generate([file], **options)).choices[0].token_ids))

asyncio.run(main())
"""


def run(*command, cwd, **environment):
    return subprocess.check_output(command, cwd=cwd, env=ENVIRONMENT | environment, text=True)


def assert_answers(cluster, folder, *python, **environment):
    (folder / "picture.png").write_bytes(to_bytes(picture(0)))
    output = run(*python, "-c", PROGRAM, cluster.address, "picture.png", cwd=folder, **environment)
    assert output.splitlines() == [
        "invalid_media",
        "embeddings are returned as NumPy arrays; run: pip install numpy",
        "GenerateStage needs all of Triptych; only its client is installed",
        str(tokens_of(cluster.generate(question(picture(0))))),
    ]


def build(source, folder, *flags):
    """With no flags, the wheel is built from the sdist, which must therefore be complete."""
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, *flags, source]
    run(*command, cwd=folder)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    checkout = copy_checkout(tmp_path_factory.mktemp("client") / "checkout")
    plant_secrets(checkout)
    (checkout / "services/client/.env").write_bytes(SECRET)
    return build(checkout / FOLDER, tmp_path_factory.mktemp("dist"))


def link_dependencies(requirements, folder):
    """Links this environment's copies of some packages, and of those that they require."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        package = metadata.distribution(requirement.name)
        assert package.version in requirement.specifier
        for file in package.files:
            if ".." not in file.parts and not (folder / file).is_symlink():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).symlink_to(file.locate())
        link_dependencies(package.requires or (), folder)


def test_it_answers_with_nothing_but_its_dependencies(cluster, wheel, tmp_path):
    packages = tmp_path / "packages"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(packages)
        assert not any(SECRET in archive.read(name) for name in archive.namelist())
    link_dependencies(PROJECT["dependencies"], packages)
    assert_answers(cluster, tmp_path, sys.executable, "-S", PYTHONPATH=str(packages))


def test_no_function_imports_what_is_not_shipped(wheel):
    """Running the client would show such an import only if that function were called."""
    imported = set()
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if name.endswith(".py")]
        for name in files:
            if "/services/client/" not in name:
                continue
            for node in ast.walk(ast.parse(archive.read(name))):
                if isinstance(node, ast.Import):
                    imported.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module)
    paths = [name.removeprefix("triptych_client/").removesuffix(".py") for name in files]
    shipped = {path.removesuffix("/__init__").replace("/", ".") for path in paths}
    others = {name.partition(".")[0] for name in imported - shipped} - sys.stdlib_module_names
    assert others == {"grpc", "google", "numpy", "PIL"}


def test_its_defaults_and_versions_are_the_servers():
    assert f"{LOOPBACK}:{GRPC_PORT}" == LOCAL_GATEWAY
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert PROJECT["requires-python"] == full["requires-python"]
    for requirement in PROJECT["dependencies"]:
        # The server gets Google's error messages through grpcio-status.
        assert requirement in full["dependencies"] or requirement.startswith("googleapis")


def new_environment(folder):
    """Returns a bare environment's interpreter, and a command that runs pip for it."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    return python, (sys.executable, "-m", "pip", "--python", python)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["folder", "wheel", "git"])
def test_a_fresh_environment_stays_small(cluster, wheel, tmp_path, source):
    """It downloads the dependencies. The git URL gives what has been committed."""
    git = f"git+file://{ROOT}#subdirectory={FOLDER}"
    target = {"folder": ROOT / FOLDER, "wheel": wheel, "git": git}[source]
    python, pip = new_environment(tmp_path / "venv")
    run(*pip, "install", "--only-binary", ":all:", target, cwd=tmp_path)
    assert_answers(cluster, tmp_path, python)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    size = sum(path.stat().st_blocks * 512 for path in packages.rglob("*"))
    print(f"{size / 1e6:.1f} MB in {len(list(packages.glob('*.dist-info')))} packages")
    assert size < 100e6


@pytest.mark.slow
def test_it_and_the_full_package_can_each_be_removed_without_the_other(wheel, tmp_path):
    full = build(ROOT, tmp_path, "--wheel")
    python, pip = new_environment(tmp_path / "venv")
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    link_dependencies(PROJECT["dependencies"], packages)

    def source_after(*command):
        run(*pip, *command, cwd=tmp_path)
        code = "import inspect; from triptych import Client; print(inspect.getfile(Client))"
        return run(python, "-c", code, cwd=tmp_path).removeprefix(f"{packages}/").split("/")[0]

    install = ("install", "--no-deps", "--no-index", "--no-compile")
    assert source_after(*install, wheel) == "triptych_client"
    assert source_after(*install, full) == "triptych"
    assert source_after("uninstall", "--yes", "triptych-client") == "triptych"
    assert source_after(*install, wheel) == "triptych"
    assert source_after("uninstall", "--yes", "triptych") == "triptych_client"
    # An editable install names the checkout in a .pth file, which comes after the client's files.
    (packages / "z.pth").write_text(str(ROOT / "deploy/pkg"))
    code = "import triptych; print(triptych.__file__)"
    assert run(python, "-c", code, cwd=tmp_path).startswith(str(ROOT))
