"""The flags that several commands share. Each one that is given overrides a key of the config."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from triptych.runners.interface.errors import SetupError
from triptych.runners.interface.precision import Precision
from triptych.services.cli.lifecycle import console
from triptych.services.cli.vllm_command import Translation, given_flags, translate
from triptych.services.cli.vllm_values import Keys, human_int
from triptych.services.config.file import overridden, read_config
from triptych.services.config.schema import ClusterConfig
from triptych.services.config.settings import Settings
from triptych.services.config.topology import MAX_REPLICAS, Device, Engine
from triptych.services.config.validation import parse_config
from triptych.services.runtime.keys import API_KEY
from triptych.services.runtime.logs import configure_logging

DTYPES = {"half": "float16", "float": "float32"}  # vLLM's other names are ours too.


def _option(key: str, meaning: str = "", vllm_name: str = "", **rules: Any) -> object:
    default = Settings.model_fields[key].default
    shown = False if default in (None, (), False) else str(default)
    names = [f"--{key.replace('_', '-')}", vllm_name] if vllm_name else []
    return typer.Option(*names, help=meaning, show_default=shown, **rules)


def _device(text: str) -> Device:
    try:
        return Device(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not one of {', '.join(Device)}.") from None


def _length(text: str) -> int | None:
    """vLLM's `auto` and -1 mean the most that fits, which is our default."""
    if text.lower() in ("auto", "-1"):
        return None
    try:
        return human_int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a number such as 8192, 8K or 32k.") from None


def device_option(meaning: str) -> object:
    """Typer's own list of choices would refuse `cuda`."""
    return typer.Option(help=meaning, parser=_device, metavar="|".join(Device))


ConfigFile = Annotated[Path | None, typer.Option(metavar="FILE", help="A cluster's config.")]
PrecisionFlag = Annotated[Precision | None, _option("precision", "What the model computes in.")]
ModelImpl = Annotated[
    str | None, _option("model_impl", "Forces the transformers tier.", metavar="auto|transformers")
]
EngineFlag = Annotated[Engine | None, _option("engine", "What computes in the LM's replicas.")]
EnginePython = Annotated[
    str | None, _option("engine_python", "The interpreter that has vLLM.", metavar="PATH")
]
EngineArgs = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="vLLM's own options, as in '{\"enforce_eager\": true}'."),
]
Ec = Annotated[str | None, _option("ec", "store://, file:///FOLDER or valkey://HOST")]
StateFlag = Annotated[
    str | None,
    _option(
        "state", "Keeps files and batches: a folder, or s3://, gs:// or az://.", metavar="PLACE"
    ),
]
ServedName = Annotated[
    list[str] | None,
    _option("served_model_name", "A name for clients; MODEL by default. Repeatable."),
]
Host = Annotated[str | None, _option("host", "The address to listen on.")]
GrpcPort = Annotated[int | None, _option("grpc_port", min=1, max=65535)]
HttpPort = Annotated[int | None, _option("http_port", "", "--port", min=1, max=65535)]
NoKey = Annotated[
    bool | None, typer.Option("--allow-no-key", help="Listen beyond loopback with no API key.")
]
MediaHosts = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-media-host", metavar="HOST", help="Fetch media URLs from it. Repeatable."
    ),
]
Threads = Annotated[
    int | None, _option("threads", "For each replica; all cores by default.", min=1)
]
KvCache = Annotated[
    float | None, _option("kv_cache_mb", "For each LM replica; 30% of free memory by default.")
]
KvFolder = Annotated[
    str | None, _option("kv_folder", "Keeps KV on disk, through restarts.", metavar="FOLDER")
]
KvFolderSize = Annotated[float | None, _option("kv_folder_mb", "The most that it holds.")]
PrefixCache = Annotated[
    bool | None,
    typer.Option("--prefix-cache/--no-prefix-cache", help="Whether requests reuse KV."),
]
ContextLength = Annotated[
    int | None,
    _option(
        "context_length",
        "The model's by default; 8K is 8192.",
        "--max-model-len",
        parser=_length,
        metavar="N",
    ),
]
StoreSize = Annotated[int | None, _option("store_mb", "The built-in store's memory.", min=1)]
DeviceFlag = Annotated[
    Device, device_option("What the encoders and the LM compute on; auto is a usable GPU, if any.")
]
TensorParallel = Annotated[
    int | None,
    typer.Option(
        "--tensor-parallel",
        "--tensor-parallel-size",
        "-tp",
        min=1,
        max=64,
        metavar="N",
        help="Spread each LM replica over N devices.",
    ),
]
Replicas = Annotated[
    int | None,
    typer.Option(
        "--replicas",
        "--data-parallel-size",
        "-dp",
        min=1,
        max=MAX_REPLICAS,
        metavar="N",
        help="Each LM pool's size; by default, what fills the GPUs.",
    ),
]
MaxSequences = Annotated[
    int | None, _option("max_sequences", "The most in one step.", "--max-num-seqs", min=1)
]
Speculate = Annotated[
    str | None, _option("speculate", "Whether to draft tokens where that pays.", metavar="auto|off")
]
Dtype = Annotated[str | None, typer.Option(help="vLLM's name for --precision.", hidden=True)]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")]
ChatTemplate = Annotated[
    str | None, typer.Option(metavar="FILE", help="A Jinja template, in place of the checkpoint's.")
]
ApiKeys = Annotated[
    list[str] | None, typer.Option("--api-key", help=f"As {API_KEY}, but other users can see it.")
]
RayAddress = Annotated[str, typer.Option(help="A running Ray cluster. Run this on its head.")]


def config_from(context: typer.Context, file: Path | None) -> ClusterConfig:
    """Builds the config from the file, and each command parameter that is named for a setting."""
    given = {
        name: value
        for name, value in context.params.items()
        if name in Settings.model_fields and value not in (None, (), [])
    }
    given.pop("devices", None)  # This flag of `plan` is its own budget, and not the config's key.
    if not file and "model" not in given:
        raise SetupError("name a MODEL, or a config with --config FILE")
    if more := context.params.get("more_models"):
        given["models"] = _by_key(more)
    if dtype := context.params.get("dtype"):
        precision = DTYPES.get(dtype, dtype)
        if given.setdefault("precision", precision) != precision:
            raise SetupError("--dtype and --precision are one option, and are given two values")
    if names := given.get("served_model_name"):
        given["served_model_name"] = list(names) if len(names) > 1 else names[0]
    if "chat_template" in given:
        given["chat_template"] = _read_template(given["chat_template"])
    if "engine_args" in given:
        given["engine_args"] = _read_engine_args(given["engine_args"])
    if keys := context.params.get("api_key"):
        os.environ[API_KEY] = ",".join(keys)
    config = _build(file, given)
    if vllm_flags := given_flags(context):
        on_vllm = all(model.engine is Engine.VLLM for model in config.models)
        config = _build(file, given | _apply(translate(vllm_flags, on_vllm), given))
    if revision := context.params.get("revision"):
        if given.get("model", "").partition("@")[2] not in ("", revision):
            raise SetupError(f"--revision {revision} is not the revision in {given['model']}")
        config = _at_revision(config, revision)
    configure_logging(config.log_format)
    return config


def _build(file: Path | None, keys: Keys) -> ClusterConfig:
    return read_config(file, keys) if file else parse_config(overridden({}, keys))


def _apply(translation: Translation, given: Keys) -> Keys:
    """Sets the environment, names the flags that have no effect, and returns the keys."""
    for path, value in translation.keys.items():
        key, _, name = path.partition(".")
        own = given.get(key, {}).get(name) if name else given.get(key)
        if own not in (None, value):
            raise SetupError(f"two flags give {path} different values")
    os.environ.update(translation.environment)
    if translation.unused:
        console.print(f"Not needed here: {' '.join(translation.unused)}")
    return translation.keys


def is_given(context: typer.Context, parameter: str) -> bool:
    source = context.get_parameter_source(parameter)
    return bool(source and source.name != "DEFAULT")


def refuse_beside(context: typer.Context, flag: str, others: Sequence[str]) -> None:
    for other in others:
        if is_given(context, other):
            raise SetupError(f"--{other.replace('_', '-')} cannot be given with {flag}")


def _at_revision(config: ClusterConfig, revision: str) -> ClusterConfig:
    """Flags override the top level's keys, so the revision is that of the model written there."""
    model, *others = config.models
    if model.key or Path(model.model).is_dir():
        raise SetupError("--revision is for a hub model, and not for a folder")
    source = f"{model.model.partition('@')[0]}@{revision}"
    return config.with_models(model.model_copy(update={"model": source}), *others)


def _by_key(models: Sequence[str]) -> dict[str, str]:
    """Gives each model a key, from the last part of its name."""
    keyed: dict[str, str] = {}
    for model in models:
        words = re.findall(r"[a-z0-9]+", Path(model.partition("@")[0]).name.lower())
        key = "-".join(words).lstrip("0123456789-")[:26].rstrip("-") or "model"
        keyed[f"{key}-{len(keyed) + 1}" if key in keyed else key] = model
    return keyed


def _read_engine_args(given: str) -> object:
    try:
        return json.loads(given)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"--engine-args takes a JSON object: {error}") from None


def _read_template(given: str) -> str:
    """As in vLLM, the flag names a file, or else is the template itself."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read the chat template {given}: {error}") from None
