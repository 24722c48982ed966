"""The last resort for finding what wraps a model or an optimizer.

No parameter refers to its FSDP module, no optimizer to the DeepSpeed engine that holds it, and
nothing that a callback is given to Hugging Face's Trainer. If neither `model` nor a wrapper given
to `accelerate` leads there, only the collector's list does.
"""

import gc
from collections.abc import Callable
from typing import Any


def search_heap(is_wanted: Callable[[type], bool]) -> list[Any]:
    """It takes a good part of a second, so callers keep the result."""
    everything = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, everything))))
    return [item for item in everything if type(item) in kinds]
