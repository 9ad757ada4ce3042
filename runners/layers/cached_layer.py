"""How a layer declares what it keeps of a sequence between steps."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from triptych.runners.backends.interface import Heads
from triptych.runners.interface.kv_cache import KvKind


class LayerSpec(NamedTuple):
    """One layer's cache. The layers of a kind share their pages, and so must have equal specs."""

    kind: KvKind
    shape: tuple[int, ...]  # This rank's KV heads and their width, or a recurrent state's values.
    all_heads: Heads | None = None  # The heads of all ranks. None if each rank has everything.


class CachedLayer(ABC):
    """A layer with a cache. The memory plan and the scheduler's managers follow from the specs."""

    index = 0  # DecoderLayers numbers the layers of each kind.

    @property
    @abstractmethod
    def spec(self) -> LayerSpec: ...
