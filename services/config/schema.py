"""The one description of a cluster, which files, flags and the Helm chart all produce."""

import difflib
import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from triptych.runners.interface.errors import SetupError
from triptych.services.config.settings import (
    ClusterTls,
    Limits,
    MediaDefaults,
    Section,
    Settings,
    Tls,
)
from triptych.services.config.topology import LM_ROLES, Device, Pool, Role, Scaling

VERSION = 1

KeyPath = tuple[object, ...]

NO_GENERATOR = "no pool generates; add an lm pool, or prefill and decode"


class ConfigError(SetupError):
    """A mistake in a config, with the path of the key at fault."""

    def __init__(self, key_path: KeyPath, cause: str) -> None:
        super().__init__(f"{'.'.join(map(str, key_path))}: {cause}" if key_path else cause)
        self.key_path = key_path


class Config(Settings):
    """A cluster's settings and its pools."""

    version: Literal[1] = 1
    upgrade: Literal["surge", "in-place"] = "surge"
    pools: dict[str, Pool] = Field(default_factory=dict)

    @field_validator("pools", mode="before")
    @classmethod
    def _name_roles(cls, pools: Any) -> Any:
        """A pool that is named for a role has that role."""
        if not isinstance(pools, dict):
            return pools
        return {
            name: {"role": name} | (pool or {})
            if name in list(Role) and isinstance(pool, dict | None)
            else pool
            for name, pool in pools.items()
        }

    def settings_for(self, pool: Pool) -> Settings:
        fields = {name: getattr(self, name) for name in Settings.model_fields}
        reserved = int(pool.resources.get("CPU", 0))
        fields["threads"] = pool.threads or self.threads or reserved or None
        fields["kv_cache_mb"] = pool.kv_cache_mb or self.kv_cache_mb
        return Settings(**fields)


# The section that holds a key, by the top-level key above it and the key's own depth.
SECTIONS: dict[KeyPath, type[Section]] = {
    (): Config,
    ("limits", 2): Limits,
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
    for name, pool in config.pools.items():
        for key, cause in pool_errors(name, pool):
            raise ConfigError(("pools", name, *key), cause)
    if config.pools:
        _check_stages(config)
    if config.cluster_tls:
        _check_encrypted(config)
    return config


def _explain(error: Any) -> ConfigError:
    key_path = error["loc"]
    if error["type"] == "missing":
        return ConfigError(key_path, "this key is required")
    if error["type"] == "extra_forbidden":
        keys = list(SECTIONS[(key_path[0], len(key_path)) if key_path[1:] else ()].model_fields)
        close = difflib.get_close_matches(str(key_path[-1]).lower(), keys, 1)
        hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(keys)}"
        return ConfigError(key_path, f"unknown key; {hint}")
    cause = re.sub(r"^(Input|String|Value error,) | or instance of \w+", "", error["msg"])
    return ConfigError(key_path, f"{cause}, not {error['input']!r:.80}")


def pool_errors(name: str, pool: Pool) -> Iterator[tuple[KeyPath, str]]:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?", name):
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


def _check_stages(config: Config) -> None:
    names = {pool.role: name for name, pool in config.pools.items()}
    for role, partner in ((Role.PREFILL, Role.DECODE), (Role.DECODE, Role.PREFILL)):
        if role in names and partner not in names:
            cause = f"a {role} pool needs a {partner} pool; the lm role does both"
            raise ConfigError(("pools", names[role]), cause)
    if not names.keys() & {Role.ENCODER, *LM_ROLES}:
        raise ConfigError(("pools",), NO_GENERATOR)
    if Role.STORE in names and config.ec != "store://":
        raise ConfigError(("pools", names[Role.STORE]), "a store is used only with ec: store://")
