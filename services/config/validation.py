"""Turns fields into a config, and explains each mistake that shows without the models."""

import contextlib
import difflib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from triptych.runners.interface.errors import SetupError
from triptych.services.config.declaration import Section
from triptych.services.config.schema import NOT_INHERITED, VERSION, Config, ModelConfig
from triptych.services.config.settings import (
    ClusterTls,
    Limits,
    MediaDefaults,
    Slo,
    Tls,
)
from triptych.services.config.topology import (
    AUTO,
    LM_ROLES,
    TOP_LEVEL,
    Device,
    Pool,
    Role,
    Scaling,
)

KeyPath = tuple[object, ...]

NO_GENERATOR = "no pool generates; add an lm pool, or prefill and decode"

NAME = re.compile(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?")  # Of a pool, and a model's key.
# A gateway applies these before it knows a request's model.
GATEWAY_LIMITS = ("request_mb", "json_depth", "values", "request_seconds", "client_seconds")


class ConfigError(SetupError):
    """A mistake in a config, with the path of the key at fault."""

    def __init__(self, key_path: KeyPath, cause: str) -> None:
        super().__init__(f"{'.'.join(map(str, key_path))}: {cause}" if key_path else cause)
        self.key_path, self.cause = key_path, cause


@contextlib.contextmanager
def about_model(key: str) -> Iterator[None]:
    """Makes an error say which of `models` it is about."""
    try:
        yield
    except SetupError as error:
        if key == TOP_LEVEL:
            raise
        if isinstance(error, ConfigError):
            raise ConfigError(("models", key, *error.key_path), error.cause) from None
        raise ConfigError(("models", key), str(error)) from None


# The section that holds a key, by the top-level key above it and the key's own depth.
SECTIONS: dict[KeyPath, type[Section]] = {
    ("limits", 2): Limits,
    ("slo", 2): Slo,
    ("tls", 2): Tls,
    ("cluster_tls", 2): ClusterTls,
    ("media", 2): MediaDefaults,
    ("pools", 3): Pool,
    ("pools", 4): Scaling,
}


def parse_config(fields: object) -> Config:
    """Checks all that can be checked without the model. Raises ConfigError."""
    if not isinstance(fields, dict):
        raise ConfigError((), "a config is a mapping of keys to values")
    if (version := fields.get("version", VERSION)) != VERSION:
        cause = f"this release reads version {VERSION}, not {version!r:.40}"
        raise ConfigError(("version",), cause)
    try:
        config = Config.model_validate(fields)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the better clue.
        raise _explain(min(error.errors(), key=lambda e: e["type"] == "missing")) from None
    _check_model(config, shares_pools=bool(config.models))
    if config.models:
        _check_models(config)
    stores = (name for name, pool in config.pools.items() if pool.role is Role.STORE)
    if config.ec != "store://" and (name := next(stores, None)):
        raise ConfigError(("pools", name), "a store is used only with ec: store://")
    if config.cluster_tls:
        _check_encrypted(config)
    return config


def _explain(error: Any) -> ConfigError:
    key_path = error["loc"]
    if error["type"] == "missing":
        return ConfigError(key_path, "this key is required")
    if error["type"] == "extra_forbidden":
        inner = key_path[2:] if key_path[0] == "models" else key_path
        if inner != key_path and len(inner) == 1 and inner[0] in Config.model_fields:
            return ConfigError(key_path, "all models share this key, so set it at the top level")
        outermost = Config if inner == key_path else ModelConfig
        keys = list((SECTIONS[inner[0], len(inner)] if inner[1:] else outermost).model_fields)
        close = difflib.get_close_matches(str(key_path[-1]).lower(), keys, 1)
        hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(keys)}"
        return ConfigError(key_path, f"unknown key; {hint}")
    cause = re.sub(r"^(Input|String|Value error,) | or instance of \w+", "", error["msg"])
    return ConfigError(key_path, f"{cause}, not {error['input']!r:.80}")


def pool_errors(name: str, pool: Pool) -> Iterator[tuple[KeyPath, str]]:
    if not NAME.fullmatch(name):
        yield (), "a pool's name is up to 30 small letters, digits and hyphens"
    if name in (Role.GATEWAY, Role.STORE) and pool.role != name:
        yield ("role",), f"the name {name} is kept for that role"
    if pool.with_encoder and pool.role not in (Role.PREFILL, Role.LM):
        yield ("with_encoder",), "only a prefill or lm pool can host an encoder"
    if pool.tensor_parallel > 1 and pool.role not in LM_ROLES:
        yield ("tensor_parallel",), f"the {pool.role} role scales by replicas alone"
    if pool.ranks > 1 and pool.device is Device.GPU and pool.resources.get("GPU", 1) != 1:
        yield ("resources", "GPU"), "each rank takes one whole GPU"
    if pool.kv_cache_mb and pool.role not in LM_ROLES:
        yield ("kv_cache_mb",), f"the {pool.role} role keeps no KV"
    if pool.device is not Device.CPU and not pool.role.runs_model:
        yield ("device",), f"the {pool.role} role runs on a CPU"
    if pool.device is Device.NEURON and pool.role in (Role.PREFILL, Role.DECODE):
        yield ("role",), "Neuron cannot hand KV over, so use the lm role"
    for resource, amount in pool.resources.items():
        if resource in ("cpu", "gpu"):
            yield ("resources", resource), f"Ray spells this {resource.upper()}"
        if amount % 1 and (resource == "neuron_cores" or amount > 1):
            yield ("resources", resource), f"Ray takes only a whole number here, not {amount}"
    least, most = pool.bounds
    if least > most:
        yield ("min_replicas",), f"{least} is above max_replicas, {most}"
    if cause := pool.size_error(least):
        yield ("min_replicas",), cause
    if cause := pool.size_error(pool.size):
        yield ("replicas",), cause


def _check_encrypted(config: Config) -> None:
    """Refuses what would carry KV or embeddings past cluster_tls."""
    if config.kv_transport == "nixl":
        cause = "nixl cannot be used with cluster_tls, since it does not encrypt; use auto"
        raise ConfigError(("kv_transport",), cause)
    # The rest of the URL may hold a password.
    if (scheme := config.ec.partition(":")[0][:20]) not in ("store", "valkeys"):
        cause = f"{scheme}:// cannot be used with cluster_tls, which would not protect its entries"
        raise ConfigError(("ec",), f"{cause}; use store:// or valkeys://")


def _served_names(config: ModelConfig) -> list[str]:
    return config.names if config.served_model_name else [config.model.partition("@")[0]]


def _check_model(config: ModelConfig, shares_pools: bool) -> None:
    """With `shares_pools`, it may list gateways and stores alone."""
    for name, pool in config.pools.items():
        for key, cause in pool_errors(name, pool):
            raise ConfigError(("pools", name, *key), cause)
    for name in config.adapters.keys() & set(_served_names(config)):
        raise ConfigError(("adapters", name), "the model itself has this name")
    names = {pool.role: name for name, pool in config.pools.items()}
    for role, partner in ((Role.PREFILL, Role.DECODE), (Role.DECODE, Role.PREFILL)):
        if role in names and partner not in names:
            cause = f"a {role} pool needs a {partner} pool; the lm role does both"
            raise ConfigError(("pools", names[role]), cause)
    if names and not shares_pools and not any(role.runs_model for role in names):
        raise ConfigError(("pools",), NO_GENERATOR)
    if config.slo and not (config.slo.ttft_seconds or config.slo.token_seconds):
        raise ConfigError(("slo",), "set ttft_seconds, token_seconds or both")
    if config.devices:
        own = [pool for pool in config.pools.values() if pool.role.runs_model]
        if not config.slo:
            raise ConfigError(("devices",), "sharing devices between pools needs an `slo`")
        if all(pool.size != AUTO for pool in own):
            raise ConfigError(("devices",), "no pool has `replicas: auto`, so none can get them")
        if (least := sum(pool.minimum * pool.tensor_parallel for pool in own)) > config.devices:
            raise ConfigError(("devices",), f"the pools take at least {least}")


def _check_models(config: Config) -> None:
    for key in () if config.model else sorted(NOT_INHERITED - {"model", "pools"}):
        if getattr(config, key) != Config.model_fields[key].default:
            raise ConfigError((key,), "the top level has no `model`, so set this under `models`")
    for name in () if config.model else config.pools.keys() - config.shared_pools.keys():
        raise ConfigError(("pools", name), "the top level has no `model`, so put it under `models`")
    for key, model in config.models.items():
        if not NAME.fullmatch(key):
            cause = "a model's key is up to 30 small letters, digits and hyphens"
            raise ConfigError(
                ("models", key), f"{cause}; its name for clients is served_model_name"
            )
        with about_model(key):
            if not model.model:
                raise ConfigError(("model",), "this key is required")
            for name in (name for name, pool in model.pools.items() if not pool.role.runs_model):
                raise ConfigError(
                    ("pools", name), "all models share it, so list it at the top level"
                )
            for limit in GATEWAY_LIMITS:
                if getattr(model.limits, limit) != getattr(config.limits, limit):
                    raise ConfigError(("limits", limit), "all models share the top level's")
            if key in model.adapters:
                raise ConfigError(("adapters", key), "the model itself has this name")
            _check_model(model, shares_pools=False)
    owners: dict[str, str] = {}
    for key, own in config.by_model().items():
        for name in filter(None, {key, *_served_names(own), *own.adapters}):
            if (owner := owners.setdefault(name, key)) != key:
                other = f"models.{owner}" if owner else "the top level's model"
                cause = f"{other} has the name {name!r} too; set another served_model_name"
                raise ConfigError(("models", key), cause)
