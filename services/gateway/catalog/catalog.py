"""The models that a gateway serves, and which of them a request means."""

from collections.abc import Callable, Mapping
from functools import partial

from triptych.protos.v1.admin_pb2 import AdapterInfo
from triptych.protos.v1.inference_pb2 import ErrorDetail, ModelInfo
from triptych.runners.interface.task import Task
from triptych.services.gateway.catalog.slot import ModelSlot
from triptych.services.gateway.catalog.version import ModelVersion
from triptych.services.gateway.observability.metrics import Metrics
from triptych.services.gateway.request.errors import RequestError, invalid, model_not_found
from triptych.services.runtime.directory import WantedModel


class ModelCatalog:
    def __init__(
        self, wanted: Mapping[str, WantedModel], open_version: Callable[..., ModelVersion]
    ) -> None:
        """Opens the models. One that fails is left out, unless all do. Raises SetupError.

        `open_version` builds a ModelVersion from a wanted model, a node, a key and metrics.
        """
        self._open_version = open_version
        # These count the calls that reach no model, and those of a model whose key is empty.
        self.unlabelled_metrics = Metrics()
        self.slots = {key: self._new_slot(key, model) for key, model in wanted.items()}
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

    def current(self) -> dict[str, ModelVersion]:
        """Returns the version that gets new requests, by key, for each model that is open."""
        return {key: slot.current for key, slot in self.slots.items() if slot.current}

    def metrics(self) -> dict[str, Metrics]:
        return {"": self.unlabelled_metrics} | {key: s.metrics for key, s in self.slots.items()}

    @property
    def first(self) -> ModelSlot:
        """The first model that is open, if any is."""
        return min(self.slots.values(), key=lambda slot: not slot.current)

    def named(self, name: str) -> ModelSlot | None:
        """Returns the model that has this name or key."""
        return next((s for s in self.slots.values() if name in (s.key, *s.settings.names)), None)

    async def find(self, name: str, task: Task | None = None) -> ModelSlot:
        """Finds the model with this name, key or adapter. Raises RequestError.

        A lone model is returned for any name, which its `find_adapter` then checks.
        """
        if len(self.slots) == 1 or not (name or task):
            return await self.first.opened()
        if not name:
            return await self._default_for(task).opened()
        if slot := self.named(name) or await self._owner_of_adapter(name):
            return await slot.opened()
        raise model_not_found(f"{name[:200]!r} is not served here; {self._listed()} are")

    async def resolve(self, name: str, task: Task | None = None) -> ModelSlot:
        """Like `find`, but checks the name for a lone model too."""
        slot = await self.find(name, task)
        await slot.serving().find_adapter(name)
        return slot

    def _default_for(self, task: Task | None) -> ModelSlot:
        """Returns the default model, or else the only one that has the task."""
        able = [key for key, version in self.current().items() if task in version.info().tasks]
        for slot in self.slots.values():
            if slot.is_default and (slot.key in able or not slot.current):
                return slot
        if len(able) == 1:
            return self.slots[able[0]]
        cause = f"{len(able) or 'none'} of {self._listed()} can serve the task {task}"
        raise invalid("model", f"{cause}; name one" if able else cause)

    def _listed(self) -> str:
        return ", ".join(repr(slot.settings.name) for slot in self.slots.values())

    async def _owner_of_adapter(self, name: str) -> ModelSlot | None:
        slots = [slot for slot in self.slots.values() if slot.current]
        # A model that holds the adapter is asked first: with Ray's head down, the others fail.
        slots.sort(key=lambda slot: not slot.serving().adapters.holds(name))
        for slot in slots:
            try:
                await slot.serving().find_adapter(name)
            except RequestError as error:
                if error.reason == ErrorDetail.REASON_MODEL_NOT_FOUND:
                    continue
                if error.reason == ErrorDetail.REASON_UNAVAILABLE:
                    raise  # The owner may be any model.
            return slot  # Any other error is that model's to give.
        return None

    async def info(self, name: str) -> ModelInfo:
        """Describes the model with this name, key or adapter. Raises RequestError."""
        slot = await self.resolve(name)
        info = await slot.serving().full_info()
        info.models.extend(each.settings.name for each in self.slots.values())
        return info

    async def load_adapter(self, name: str, source: str, model: str) -> AdapterInfo:
        slot = await self.resolve(model, Task.GENERATE)
        owner = slot
        if name and len(self.slots) > 1:
            owner = self.named(name) or await self._owner_of_adapter(name) or slot
        if owner is not slot or (name and name == slot.key):
            raise invalid("name", f"{name[:200]!r} already means {owner.settings.name}")
        return await slot.serving().adapters.load(name, source)

    async def unload_adapter(self, name: str) -> None:
        slot = await self.find(name)
        await slot.serving().adapters.unload(name)
