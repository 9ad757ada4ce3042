"""What gateways serve of one model, which its upgrade may still need. Ray's head keeps it, since
an upgrade replaces the supervisor that knew."""

import contextlib
import pickle

from pydantic import ValidationError

from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.release import ModelRelease
from triptych.services.config.schema import Config
from triptych.services.config.topology import qualified

# A model's key goes before both of these.
PREFIX = "served-config-1/"  # Then comes a compatibility id. The value is a config, as JSON.
OFFER = "offered-model-1"  # The digest of the code that alone can read the pickle after it.


class ServedConfigs:
    def __init__(self, key: str) -> None:
        self._store = ClusterStore(Section.SUPERVISOR)
        self._prefix, self._offer_key = qualified(key, PREFIX), qualified(key, OFFER)
        self._configs: dict[str, Config] | None = None
        self._offer: ModelRelease | None = None

    def offer(self, model: ModelRelease | None, code: str) -> ModelRelease | None:
        """Notes the version that gateways should serve. Given none, returns the last one."""
        if model and model != self._offer:
            self._store[self._offer_key] = code.encode() + pickle.dumps(model)
            self._offer = model
        if not self._offer and (kept := self._store.get(self._offer_key, b"")).startswith(
            code.encode()
        ):
            self._offer = pickle.loads(kept[len(code) :])
        return self._offer

    def earlier(
        self, model: ModelRelease | None, served: set[str], old_requests: bool
    ) -> dict[str, Config]:
        """Returns the other versions that may still get work, by compatibility id.

        `served` has the ids that gateways give new requests to. It notes the wanted version once
        that is among them, and forgets the others once no request can need them.
        """
        configs, wanted = self._read(), model.compatibility_id if model else ""
        if model and wanted in served and configs.get(wanted) != model.config:
            self._store[self._prefix + wanted] = model.config.model_dump_json().encode()
            configs[wanted] = model.config
        others = {id_: config for id_, config in configs.items() if id_ != wanted}
        if served == {wanted} and not old_requests:
            for id_ in others:
                self._store.pop(self._prefix + id_, None)
                del configs[id_]
        return {id_: config for id_, config in others.items() if id_ in served or old_requests}

    def forget(self) -> None:
        for key in (self._offer_key, *(self._prefix + id_ for id_ in self._read())):
            self._store.pop(key, None)

    def _read(self) -> dict[str, Config]:
        if self._configs is None:
            stored, self._configs = self._store.under(self._prefix), {}
            for id_, value in stored.items():
                with contextlib.suppress(ValidationError):  # Later code wrote it, with new keys.
                    self._configs[id_] = Config.model_validate_json(value)
        return self._configs
