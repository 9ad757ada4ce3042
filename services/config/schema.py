"""The one description of a cluster, which files, flags and the Helm chart all produce."""

from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from triptych.services.config.settings import ModelSettings, Settings
from triptych.services.config.topology import TOP_LEVEL, Pool, Role, qualified

VERSION = 1

# At the top level, these are about its own model alone.
NOT_INHERITED = {
    *("model", "served_model_name", "model_impl", "media", "chat_template", "adapters"),
    *("context_length", "slo", "devices", "pools"),
}


class ModelConfig(ModelSettings):
    """One model's settings and its pools."""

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


class Config(Settings, ModelConfig):
    """A cluster: its settings, its gateways and stores, the model at its top level if `model` is
    not empty, and further models."""

    version: Literal[1] = 1
    models: dict[str, ModelConfig] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, fields: Any) -> Any:
        """Gives each of `models` the top level's value for a key that it leaves out."""
        if not isinstance(fields, dict) or not isinstance(models := fields.get("models"), dict):
            return fields
        inherited = ModelConfig.model_fields.keys() - NOT_INHERITED
        defaults = {key: value for key, value in fields.items() if key in inherited}

        def complete(own: object) -> object:
            if not isinstance(own := {"model": own} if isinstance(own, str) else own, dict):
                return own
            if isinstance(own.get("limits"), dict) and isinstance(fields.get("limits"), dict):
                own = own | {"limits": fields["limits"] | own["limits"]}
            return defaults | own

        completed = {key: complete(own) for key, own in models.items()}
        return ({"model": ""} if models else {}) | fields | {"models": completed}

    @property
    def shared_pools(self) -> dict[str, Pool]:
        return {name: pool for name, pool in self.pools.items() if not pool.role.runs_model}

    def by_model(self) -> dict[str, "Config"]:
        """For each model's key, a config with that model alone, and only its own pools."""
        sections: dict[str, ModelConfig] = (
            {TOP_LEVEL: self} if self.model or not self.models else {}
        )
        configs = {}
        for key, section in (sections | self.models).items():
            own = {name: getattr(section, name) for name in ModelConfig.model_fields}
            pools = {qualified(key, n): p for n, p in section.pools.items() if p.role.runs_model}
            configs[key] = self.model_copy(update=own | {"pools": pools, "models": {}})
        return configs

    def all_pools(self) -> dict[str, Pool]:
        """The pools of all models and the shared ones, by their qualified names."""
        models = self.models.items()
        return self.pools | {qualified(k, n): p for k, m in models for n, p in m.pools.items()}

    def settings_for(self, pool: Pool) -> Settings:
        fields = {name: getattr(self, name) for name in Settings.model_fields}
        reserved = int(pool.resources.get("CPU", 0))
        fields["threads"] = pool.threads or self.threads or reserved or None
        fields["kv_cache_mb"] = pool.kv_cache_mb or self.kv_cache_mb
        return Settings(**fields)
