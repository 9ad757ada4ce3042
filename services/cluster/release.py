"""A completed config, and all else that decides whether a running replica is up to date."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from blake3 import blake3

from triptych.services.config.schema import Config
from triptych.services.config.topology import LM_ROLES, Role
from triptych.services.runtime.keys import ADMIN_KEY, API_KEY

# What replicas take from the environment of whoever deploys them.
FORWARDED: dict[str, tuple[Role, ...]] = {
    **dict.fromkeys(("HF_TOKEN", "TRIPTYCH_VALKEY_PASSWORD"), tuple(Role)),
    **dict.fromkeys((API_KEY, ADMIN_KEY), (Role.GATEWAY,)),
}

# A change to a setting replaces only the roles that read it. Those not named here are read by
# all. A gateway takes on a new model as it runs, and a worker's is in its compatibility id.
READERS: dict[str, tuple[Role, ...]] = {
    **dict.fromkeys(("model", "served_model_name", "precision"), ()),
    **dict.fromkeys(
        ("host", "grpc_port", "http_port", "allow_no_key", "allow_media_hosts"), (Role.GATEWAY,)
    ),
    **dict.fromkeys(("replica_wait_seconds", "otlp_endpoint", "tls", "limits"), (Role.GATEWAY,)),
    **dict.fromkeys(("allow_public_media", "media_folder", "cache_per_key"), (Role.GATEWAY,)),
    **dict.fromkeys(("media", "adapters"), (Role.GATEWAY,)),
    **dict.fromkeys(("kv_cache_mb", "context_length", "encoder_cache_tokens"), LM_ROLES),
    **dict.fromkeys(("max_sequences", "prefill_tokens", "lease_seconds"), LM_ROLES),
    **dict.fromkeys(("threads", "stall_seconds", "max_adapters"), (Role.ENCODER, *LM_ROLES)),
    "store_mb": (Role.STORE,),
}
SIZING = {"replicas", "min_replicas", "max_replicas"}


@dataclass(frozen=True)
class Release:
    config: Config
    compatibility_id: str
    code: str
    environment: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, config: Config) -> "Release":
        from triptych.runners.models.registry import open_model
        from triptych.services.runtime.identity import compatibility_id

        environment = {name: os.environ[name] for name in FORWARDED if name in os.environ}
        model = compatibility_id(open_model(config.model), config.precision)
        return cls(config, model, code_digest(), environment)

    def environment_for(self, role: Role) -> dict[str, str]:
        return {name: value for name, value in self.environment.items() if role in FORWARDED[name]}

    def revision(self, name: str) -> str:
        """Changes when the pool's replicas must be replaced."""
        pool = self.config.pools[name]
        settings = self.config.settings_for(pool).model_dump(mode="json")
        computes = pool.role not in (Role.GATEWAY, Role.STORE)
        facts = [
            {key: value for key, value in settings.items() if pool.role in READERS.get(key, Role)},
            pool.model_dump(mode="json", exclude={*SIZING, "scaling"}),
            self.environment_for(pool.role),
            self.code,
            computes and (self.compatibility_id, self.config.model),
        ]
        return blake3(json.dumps(facts, sort_keys=True).encode()).hexdigest(6)


def code_digest() -> str:
    """By content, since builds from a checkout share one version number."""
    root, hasher = Path(__file__).parents[2], blake3()
    for folder in ("protos", "connectors", "runners", "services"):
        for path in sorted((root / folder).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp", ".html", ".js", ".css"):
                hasher.update(path.read_bytes())
    return hasher.hexdigest(8)
