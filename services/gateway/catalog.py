"""The models that a gateway serves, and which of them a request means."""

from collections.abc import Callable, Mapping

from triptych.protos.v1.admin_pb2 import AdapterInfo
from triptych.protos.v1.inference_pb2 import ErrorDetail, ModelInfo
from triptych.runners.interface.task import Task
from triptych.services.config.topology import TOP_LEVEL
from triptych.services.gateway.model_slot import ModelSlot
from triptych.services.gateway.pipeline.adapters import LoraAdapter
from triptych.services.gateway.request.errors import RequestError, invalid, model_not_found
from triptych.services.runtime.directory import WantedModel


class ModelCatalog:
    def __init__(
        self, wanted: Mapping[str, WantedModel], make_slot: Callable[[str, WantedModel], ModelSlot]
    ) -> None:
        """Opens the models. One that fails is left out, unless all do. Raises SetupError."""
        self._make_slot, failures = make_slot, 0
        self.slots = {key: make_slot(key, model) for key, model in wanted.items()}
        self._removed: dict[str, ModelSlot] = {}  # Those that are finishing their requests.
        for key, slot in self.slots.items():
            try:
                slot.open_first(wanted[key])
            except Exception as error:
                if (failures := failures + 1) == len(wanted):
                    raise
                slot.note_failure(error)

    def follow(self, wanted: Mapping[str, WantedModel], node: str) -> None:
        """Begins to add, upgrade and remove models."""
        known = self._removed | self.slots
        self.slots = {key: known.get(key) or self._make_slot(key, m) for key, m in wanted.items()}
        for key, slot in (known | self.slots).items():
            slot.follow(wanted.get(key), node)
        self._removed = {key: s for key, s in known.items() if key not in wanted and s.old}

    def all_slots(self) -> list[ModelSlot]:
        return list((self.slots | self._removed).values())

    @property
    def first(self) -> ModelSlot:
        """The first model that is open, if any is."""
        return min(self.slots.values(), key=lambda slot: not slot.current)

    def names(self) -> list[str]:
        return [slot.settings.name for slot in self.slots.values()]

    async def find(self, name: str, task: Task | None = None) -> ModelSlot:
        """Finds the model with this name, key or adapter. Raises RequestError.

        A lone model is returned for any name, which `adapter` then checks.
        """
        slots = list(self.slots.values())
        if len(slots) == 1 or not (name or task):
            return await self.first.opened()
        if not name:
            able = [slot for slot in slots if slot.current and task in slot.current.info().tasks]
            if (top := self.slots.get(TOP_LEVEL)) and (top in able or not top.current):
                return await top.opened()
            if len(able) == 1:
                return able[0]
            cause = f"{len(able) or 'none'} of {self._listed()} can serve the task {task}"
            raise invalid("model", f"{cause}; name one" if able else cause)
        named = (slot for slot in slots if name in (slot.key, *slot.settings.names))
        if slot := next(named, None) or await self._owner_of_adapter(name):
            return await slot.opened()
        raise model_not_found(f"{name[:200]!r} is not served here; {self._listed()} are")

    def _listed(self) -> str:
        return ", ".join(map(repr, self.names()))

    async def _owner_of_adapter(self, name: str) -> ModelSlot | None:
        slots = [slot for slot in self.slots.values() if slot.current]
        # A model that holds the adapter is asked first: with Ray's head down, the others fail.
        slots.sort(key=lambda slot: not slot.serving().adapters.holds(name))
        for slot in slots:
            try:
                await self.adapter(slot, name)
            except RequestError as error:
                if error.reason == ErrorDetail.REASON_MODEL_NOT_FOUND:
                    continue
                if error.reason == ErrorDetail.REASON_UNAVAILABLE:
                    raise  # The owner may be any model.
            return slot  # Any other error is that model's to give.
        return None

    async def adapter(self, slot: ModelSlot, name: str) -> LoraAdapter:
        """The adapter that a request's `model` names, if any. Raises RequestError."""
        with (model := slot.serving()).in_use():  # An upgrade must not close it meanwhile.
            return await model.adapters.find("" if name == slot.key else name)

    async def info(self, name: str) -> ModelInfo:
        """Describes the model with this name, key or adapter. Raises RequestError."""
        await self.adapter(slot := await self.find(name), name)
        info = await slot.serving().full_info()
        info.models.extend(self.names())
        return info

    async def load_adapter(self, name: str, source: str, model: str) -> AdapterInfo:
        await self.adapter(slot := await self.find(model, Task.GENERATE), model)
        other = slot
        try:
            other = await self.find(name) if name else slot
        except RequestError as error:
            if error.reason != ErrorDetail.REASON_MODEL_NOT_FOUND:
                raise
        if other is not slot or (name and name == slot.key):
            raise invalid("name", f"{name[:200]!r} already means {other.settings.name}")
        return await slot.serving().adapters.load(name, source)

    async def unload_adapter(self, name: str) -> None:
        await (await self.find(name)).serving().adapters.unload(name)
