"""Which model a request means, among those that its tenant may use."""

from triptych.protos.v1.admin_pb2 import AdapterInfo
from triptych.protos.v1.inference_pb2 import ErrorDetail, ModelInfo
from triptych.runners.interface.task import Task
from triptych.services.gateway.catalog.slot import ModelSlot
from triptych.services.gateway.catalog.version import ModelVersion
from triptych.services.gateway.request.errors import RequestError, invalid, model_not_found


class ModelView:
    """Some of a gateway's models, by key. No result or error mentions any other."""

    def __init__(self, slots: dict[str, ModelSlot]) -> None:
        self.slots = slots

    def current(self) -> dict[str, ModelVersion]:
        """Returns the version that gets new requests, by key, for each model that is open."""
        return {key: slot.current for key, slot in self.slots.items() if slot.current}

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
        if not self.slots:
            raise model_not_found("this key may use no model that is served here")
        if len(self.slots) == 1 or not (name or task):
            return await self.first.opened()
        if not name:
            return await self._default_for(task).opened()
        slot = self.named(name) or await self._owner_of_adapter(name)
        if slot:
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
