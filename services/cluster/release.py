"""A completed config, and all else that decides whether a running replica is up to date."""

import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from blake3 import blake3

from triptych.runners.loading.checkpoint import WeightsSummary, at_commit, small_file_digests
from triptych.runners.loading.hub import HUB_VARIABLES
from triptych.services.config.schema import Config
from triptych.services.config.settings import Settings
from triptych.services.config.topology import LM_ROLES, SIZE_KEYS, Pool, Role, model_of
from triptych.services.config.validation import about_model
from triptych.services.runtime.keys import ADMIN_KEY, API_KEY

# What replicas take from the environment of whoever deploys them.
FORWARDED_ENV: dict[str, tuple[Role, ...]] = {
    **dict.fromkeys((*HUB_VARIABLES, "TRIPTYCH_VALKEY_PASSWORD"), tuple(Role)),
    **dict.fromkeys((API_KEY, ADMIN_KEY), (Role.GATEWAY,)),
}

# A change to a setting replaces only the roles that read it. Those not named here are read by
# all. A gateway takes on a new model as it runs, and a worker's is in its compatibility id.
ROLES_BY_SETTING: dict[str, tuple[Role, ...]] = {
    **dict.fromkeys(("model", "served_model_name", "precision", "model_impl", "slo"), ()),
    **dict.fromkeys(("upgrade", "devices"), ()),
    **dict.fromkeys(("host", "grpc_port", "http_port", "allow_no_key"), (Role.GATEWAY,)),
    **dict.fromkeys(("replica_wait_seconds", "otlp_endpoint", "tls", "limits"), (Role.GATEWAY,)),
    **dict.fromkeys(("allow_public_media", "media_folder", "cache_per_key"), (Role.GATEWAY,)),
    **dict.fromkeys(("allow_media_hosts", "media", "adapters"), (Role.GATEWAY,)),
    **dict.fromkeys(("kv_cache_mb", "context_length", "encoder_cache_tokens"), LM_ROLES),
    **dict.fromkeys(("max_sequences", "prefill_tokens", "lease_seconds", "speculate"), LM_ROLES),
    **dict.fromkeys(("threads", "stall_seconds", "max_adapters"), (Role.ENCODER, *LM_ROLES)),
    "adapter_cache_mb": (Role.ENCODER, *LM_ROLES),
    "store_mb": (Role.STORE,),
    "kv_transport": (Role.STORE, Role.ENCODER, *LM_ROLES),
    **dict.fromkeys(("local_prefill_tokens", "chat_template"), (Role.GATEWAY,)),
    "parse_special_tokens": (Role.GATEWAY,),
}
# The checkpoint's files that no encoder reads. An LM replica takes its end tokens from them.
CHAT_FILES = re.compile(r"chat_template|generation_config")


@dataclass(frozen=True)
class ModelRelease:
    """One model as it should run."""

    config: Config  # As from Config.by_model.
    compatibility_id: str
    weights: WeightsSummary = field(repr=False)
    small_files: dict[str, str]  # The digests of the checkpoint's other files, by name.
    adapter_digests: dict[str, bytes]  # Of the config's adapters, by name.

    @classmethod
    def of(cls, config: Config, weights: WeightsSummary | None = None) -> "ModelRelease":
        """Without `weights`, it reads them on this machine."""
        from triptych.runners.models.registry import open_model
        from triptych.services.cluster.preflight import check_adapters
        from triptych.services.runtime.identity import compatibility_id

        config = config.model_copy(update={"model": at_commit(config.model)})
        family = open_model(config.model, config.model_impl, weights)
        model, files = compatibility_id(family, config.precision), small_file_digests(config.model)
        sources, digests = check_adapters(config, family)
        config = config.model_copy(update={"adapters": sources})
        return cls(config, model, weights or family.checkpoint.summarize(), files, digests)


@dataclass(frozen=True)
class Release:
    """What should run: a completed config, its models by their keys, and the code's digest."""

    config: Config
    models: dict[str, ModelRelease]
    code: str
    environment: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, config: Config, models: dict[str, ModelRelease] | None = None) -> "Release":
        """Without `models`, it reads their weights on this machine."""
        if models is None:
            models = {}
            for key, own in config.by_model().items():
                with about_model(key):
                    models[key] = ModelRelease.of(own)
        return cls(config, models, code_digest(), forwarded_environment())

    @cached_property
    def pools(self) -> dict[str, Pool]:
        """By their qualified names."""
        own = (item for model in self.models.values() for item in model.config.pools.items())
        return self.config.shared_pools | {name: p for name, p in own if p.role.runs_model}

    def settings_for(self, name: str) -> Settings:
        pool = self.pools[name]
        config = self.models[model_of(name)].config if pool.role.runs_model else self.config
        return config.settings_for(pool)

    def environment_for(self, role: Role) -> dict[str, str]:
        return {k: value for k, value in self.environment.items() if role in FORWARDED_ENV[k]}

    @cached_property
    def revisions(self) -> dict[str, str]:
        """A digest for each pool, which changes when the pool's replicas must be replaced."""
        ending = f"-{trust_id(self.config)}" if self.config.cluster_tls else ""
        return {name: self._revision(name, pool) + ending for name, pool in self.pools.items()}

    def _revision(self, name: str, pool: Pool) -> str:
        settings = self.settings_for(name).model_dump(mode="json")
        inputs: list[object] = [
            {k: v for k, v in settings.items() if pool.role in ROLES_BY_SETTING.get(k, Role)},
            pool.model_dump(mode="json", exclude={*SIZE_KEYS, "scaling"}),
            self.environment_for(pool.role),
            self.code,
        ]
        if pool.role.runs_model:
            model = self.models[model_of(name)]
            files = model.small_files.items()
            read = {f: x for f, x in files if pool.role in LM_ROLES or not CHAT_FILES.search(f)}
            inputs += [model.compatibility_id, model.config.model, read]
        return blake3(json.dumps(inputs, sort_keys=True).encode()).hexdigest(6)


def forwarded_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in FORWARDED_ENV if name in os.environ}


def code_digest() -> str:
    """Hashes the installed source, since builds from a checkout share one version number."""
    root, hasher = Path(__file__).parents[2], blake3()
    for folder in ("protos", "connectors", "runners", "services"):
        for path in sorted((root / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".html", ".js", ".css"):
                hasher.update(path.read_bytes())
    return hasher.hexdigest(8)


def trust_id(config: Config) -> str:
    """Names the CA file of cluster_tls, if any. A revision ends with it, after a hyphen."""
    return blake3(config.cluster_tls.ca.encode()).hexdigest(4) if config.cluster_tls else ""
