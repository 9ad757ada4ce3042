"""The models that a gateway serves, as they are added, upgraded and removed."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from triptych.services.gateway.catalog.slot import ModelSlot
from triptych.services.gateway.catalog.version import ModelVersion
from triptych.services.gateway.catalog.view import ModelView
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.routing.peer import Peer
from triptych.services.runtime.directory import WantedModel


class ModelCatalog(ModelView):
    """All of a gateway's models."""

    def __init__(
        self, wanted: Mapping[str, WantedModel], open_version: Callable[..., ModelVersion]
    ) -> None:
        """Opens the models. One that fails is left out, unless all do. Raises SetupError.

        `open_version` builds a ModelVersion from a wanted model, a node, a key and metrics.
        """
        self._open_version = open_version
        # These count the calls that reach no model, and those of a model whose key is empty.
        self.unlabelled_metrics = Metrics()
        super().__init__({key: self._new_slot(key, model) for key, model in wanted.items()})
        self._removed: dict[str, ModelSlot] = {}  # These models are finishing their requests.
        for key, slot in self.slots.items():
            try:
                slot.open_first(wanted[key])
            except Exception as error:
                if all(other.failure for other in self.slots.values() if other is not slot):
                    raise
                slot.note_failure(error)

    def _new_slot(self, key: str, wanted: WantedModel) -> ModelSlot:
        metrics = Metrics() if key else self.unlabelled_metrics
        open_version = partial(self._open_version, key=key, metrics=metrics)
        return ModelSlot(key, wanted, metrics, open_version)

    def follow(self, wanted: Mapping[str, WantedModel], node: str) -> None:
        """Begins to add, upgrade and remove models."""
        known = self._removed | self.slots
        self.slots = {key: known.get(key) or self._new_slot(key, m) for key, m in wanted.items()}
        for key, slot in (known | self.slots).items():
            slot.follow(wanted.get(key), node)
        self._removed = {key: s for key, s in known.items() if key not in wanted and s.old}

    def all_slots(self) -> list[ModelSlot]:
        return list((self.slots | self._removed).values())

    def peers(self) -> list[Peer]:
        return [peer for version in self.current().values() for peer in version.peers.all()]

    def metrics(self) -> dict[str, Metrics]:
        return {"": self.unlabelled_metrics} | {key: s.metrics for key, s in self.slots.items()}

    def view(self, names: Collection[str] | None) -> ModelView:
        """Returns the models that have one of these names or keys. None means all."""
        if names is None:
            return self
        wanted = {self.named(name) for name in names}
        return ModelView({key: slot for key, slot in self.slots.items() if slot in wanted})
