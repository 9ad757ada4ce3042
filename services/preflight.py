"""Fits a config to its model, and finds what can be found wrong before any replica starts."""

from pathlib import Path

from triptych.connectors.ec import STORE_URL, EcError, open_connector
from triptych.protos.v1.inference_pb2 import MediaOptions
from triptych.runners.adapters import read_peft
from triptych.runners.errors import SetupError
from triptych.runners.models import open_model
from triptych.runners.models.family import Family, Generator
from triptych.services.config import Config, ConfigError
from triptych.services.gateway.errors import RequestError
from triptych.services.gateway.media.options import read_options
from triptych.services.hosting import listen
from triptych.services.keys import require_key
from triptych.services.topology import LM_ROLES, Pool, Role, Topology


def complete(config: Config, topology: Topology = Topology.E_PD, encoders: int = 1) -> Config:
    """Downloads the model, and adds the pools that go without saying.

    The topology gives the pools of a config that has none.
    """
    require_key(config)
    config = settle(config)
    has_media = (family := check_model(config)).encoding is not None
    if not isinstance(family, Generator):
        return _encoders_only(config, encoders)
    pools = config.pools or topology.pools(has_media, encoders)
    roles = {pool.role for pool in pools.values()}
    if roles.isdisjoint(LM_ROLES):
        raise ConfigError(("pools",), "no pool generates; add an lm pool, or prefill and decode")
    if encoders != 1 and Role.ENCODER not in roles:
        cause = f"{topology} has no encoder pool" if has_media else "this model is text-only"
        raise SetupError(f"--encoders {encoders} cannot be honoured: {cause}")
    for name, pool in pools.items():
        if not has_media and (pool.with_encoder or pool.role in (Role.ENCODER, Role.STORE)):
            raise ConfigError(("pools", name), "this model is text-only, so it encodes nothing")
    if has_media and Role.ENCODER not in roles and not any(p.with_encoder for p in pools.values()):
        cause = "this model takes media; add an encoder pool, or with_encoder to another"
        raise ConfigError(("pools",), cause)
    implied = [Role.GATEWAY, Role.STORE] if has_media and config.ec == STORE_URL else [Role.GATEWAY]
    added = {role.value: Pool(role=role) for role in implied if role not in roles}
    return config.model_copy(update={"pools": added | pools})


def _encoders_only(config: Config, encoders: int) -> Config:
    pools = config.pools or {"encoder": Pool(role=Role.ENCODER, replicas=encoders)}
    for name, pool in pools.items():
        if pool.role not in (Role.GATEWAY, Role.ENCODER):
            raise ConfigError(("pools", name), "this model only embeds, which takes only encoders")
    if all(pool.role is Role.ENCODER for pool in pools.values()):
        pools = {"gateway": Pool(role=Role.GATEWAY)} | pools
    return config.model_copy(update={"pools": pools})


def settle(config: Config) -> Config:
    """Decides, once for all replicas, what depends on this machine or its working folder."""
    try:
        open_connector(config.ec, list)
    except EcError as error:
        raise ConfigError(("ec",), str(error)) from None
    decided = {
        "model": _absolute(config.model),
        "adapters": {name: _absolute(source) for name, source in config.adapters.items()},
        "served_model_name": config.served_model_name or config.model,
        "precision": config.precision.resolve(),
    }
    return config.model_copy(update=decided)


def _absolute(source: str) -> str:
    """A hub name stays as it is."""
    folder = Path(source).expanduser()
    return str(folder.resolve()) if source and folder.is_dir() else source


def check_ports(config: Config) -> None:
    with listen(config.host, config.grpc_port), listen(config.host, config.http_port):
        pass


def check_model(config: Config) -> Family:
    family = open_model(config.model)
    honoured = family.vision.options if family.vision else ()
    try:
        read_options(MediaOptions(), honoured, config)
    except RequestError as error:
        raise ConfigError(("media", error.field), str(error).partition(": ")[2]) from None
    for name, source in config.adapters.items():
        try:
            read_peft(source, family, int(config.limits.adapter_mb * 2**20))
        except SetupError as error:
            raise ConfigError(("adapters", name), str(error)) from None
    most = family.decoder.max_positions if isinstance(family, Generator) else 0
    if config.context_length and not most:
        raise ConfigError(("context_length",), "a model that only embeds has its own")
    if (config.context_length or 0) > most:
        raise ConfigError(
            ("context_length",), f"{config.context_length} exceeds the model's {most}"
        )
    family.checkpoint.digest  # noqa: B018  Once here, rather than in every replica at once.
    return family
