"""The configs of the models that gateways serve, which an upgrade may still need a replica of."""

import contextlib

from pydantic import ValidationError

from triptych.services.cluster.ray.cluster_store import ClusterStore, Section
from triptych.services.cluster.release import Release
from triptych.services.config.schema import Config

PREFIX = "served-config-1/"  # Then comes a compatibility id. The value is a config, as JSON.


class ServedConfigs:
    """Keeps configs in Ray's head, since an upgrade replaces the supervisor that knew them."""

    def __init__(self) -> None:
        self._store = ClusterStore(Section.SUPERVISOR)
        self._configs: dict[str, Config] | None = None

    def earlier(self, release: Release, served: set[str], old_requests: bool) -> dict[str, Config]:
        """Returns the other models that may still get work, by compatibility id.

        `served` has the ids that gateways give new requests to. It notes the release once it is
        among them, and forgets the others once no request can need them.
        """
        configs, wanted = self._read(), release.compatibility_id
        if wanted in served and configs.get(wanted) != release.config:
            self._store[PREFIX + wanted] = release.config.model_dump_json().encode()
            configs[wanted] = release.config
        others = {model: config for model, config in configs.items() if model != wanted}
        if served == {wanted} and not old_requests:
            for model in others:
                self._store.pop(PREFIX + model, None)
                del configs[model]
        return {model: c for model, c in others.items() if model in served or old_requests}

    def _read(self) -> dict[str, Config]:
        if self._configs is None:
            stored, self._configs = self._store.under(PREFIX), {}
            for model, value in stored.items():
                with contextlib.suppress(ValidationError):  # Later code wrote it, with new keys.
                    self._configs[model] = Config.model_validate_json(value)
        return self._configs
