"""Installed as triptych.py. It imports the full package if there is one, and else the client's.

A .pth file would not be enough: a running notebook reads none, nor does a folder that
`pip install --target` has filled.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

client_folder = str(Path(__file__).with_name("triptych_client"))
folders = [
    folder
    for folder in sys.path
    if folder != client_folder and Path(folder, "triptych", "__init__.py").is_file()
]
spec = PathFinder.find_spec("triptych", [*folders, client_folder])
package = module_from_spec(spec)
sys.modules["triptych"] = package
spec.loader.exec_module(package)
