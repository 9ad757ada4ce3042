"""Reads a config from YAML, and gives each error its line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from triptych.runners.interface.errors import SetupError
from triptych.services.config.schema import VERSION, ClusterConfig
from triptych.services.config.validation import ConfigError, KeyPath, parse_config

# These limits are far above any real file. They bound what YAML aliases can expand to.
MAX_KEYS = 20_000
MAX_DEPTH = 16


def read_config(path: Path, overrides: Mapping[str, object] | None = None) -> ClusterConfig:
    lines: dict[KeyPath, int] = {}
    fields = _load(path, lines)
    try:
        if isinstance(fields, dict):
            if "version" not in fields:
                raise ConfigError((), f"the file needs the line `version: {VERSION}`")
            fields = overridden(_resolve_paths(path.parent, fields), overrides or {})
        return parse_config(fields)
    except ConfigError as error:
        parents = (error.key_path[:length] for length in range(len(error.key_path), 0, -1))
        line = next((f":{lines[keys]}" for keys in parents if keys in lines), "")
        raise SetupError(f"{path}{line}: {error}") from None


def written_fields(path: Path) -> dict[Any, Any]:
    """Returns a file's top-level keys and their values, unchecked."""
    fields = _load(path, {})
    return fields if isinstance(fields, dict) else {}


def overridden(fields: dict[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    """A key such as `limits.images` replaces that one entry of its section."""
    merged = dict(fields)
    for path, value in overrides.items():
        key, is_entry, name = path.partition(".")
        if not is_entry:
            merged[key] = value
        elif isinstance(merged.get(key), dict | None):  # Validation refuses any other section.
            merged[key] = (merged.get(key) or {}) | {name: value}
    return merged


def _load(path: Path, lines: dict[KeyPath, int]) -> Any:
    """Parses the YAML, and fills `lines` with the line of each key."""
    try:
        loader = yaml.SafeLoader(path.read_bytes())
        root = loader.get_single_node()
        _index_lines(root, (), lines)
        return loader.construct_document(root) if root else None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"{path} is not readable YAML: {cause}") from None


def _resolve_paths(folder: Path, fields: Any) -> Any:
    """Makes the paths that start with a dot relative to the config's folder, in a config, an entry
    of `models`, or one source of a model or an adapter."""
    if isinstance(fields, str):
        return str((folder / fields).resolve()) if fields.startswith(".") else fields
    if not isinstance(fields, dict):
        return fields
    resolved = dict(fields)
    if isinstance(fields.get("model"), str):
        resolved["model"] = _resolve_paths(folder, fields["model"])
    for key in ("models", "adapters"):
        entries = fields.get(key)
        if isinstance(entries, dict):
            resolved[key] = {name: _resolve_paths(folder, each) for name, each in entries.items()}
    _place_files(folder, fields.get("cluster_tls"), ("ca", "cert", "key"))
    _place_files(folder, resolved, ("engine_python", "state", "kv_folder"))
    for key, file_key in (("tenants", "keys_file"), ("pools", "engine_python")):
        if isinstance(fields.get(key), dict):
            for section in fields[key].values():
                _place_files(folder, section, (file_key,))
    return resolved


def _place_files(folder: Path, section: Any, keys: tuple[str, ...]) -> None:
    """Puts the folder before a section's paths that start with a dot. It follows no link."""
    if not isinstance(section, dict):
        return
    for key in keys:
        file = section.get(key)
        if isinstance(file, str) and file.startswith("."):
            section[key] = str(folder.absolute() / file)


def _index_lines(node: yaml.Node | None, key_path: KeyPath, lines: dict[KeyPath, int]) -> None:
    """Notes each key's line, and refuses a repeated key, of which YAML would keep the last."""
    if not isinstance(node, yaml.CollectionNode):
        return
    is_mapping = isinstance(node, yaml.MappingNode)
    for number, item in enumerate(node.value):
        key = item[0] if is_mapping else item
        value = item[1] if is_mapping else item
        here = (*key_path, key.value if is_mapping and isinstance(key.value, str) else number)
        if here in lines:
            problem = f"{'.'.join(map(str, here))}: this key is also on line {lines[here]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        if len(lines) > MAX_KEYS or len(here) > MAX_DEPTH:
            raise ValueError("it is too large or too deep")
        lines[here] = key.start_mark.line + 1
        _index_lines(value, here, lines)
