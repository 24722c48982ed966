"""The acceleration types. Each is a `Method` in a file of its own here, found by its `name`."""

import importlib
import pkgutil

from aadl_dist.methods.base import Method
from aadl_dist.options import Options

METHODS: dict[str, type[Method]] = {
    item.name: item
    for module in pkgutil.iter_modules(__path__)
    for item in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(item, type) and issubclass(item, Method) and "name" in vars(item)
}


def method_for(options: Options) -> Method:
    kind = options.acceleration_type
    if not (isinstance(kind, str) and kind in METHODS):
        error = ValueError if isinstance(kind, str) else TypeError
        raise error(options.complaint("acceleration_type", f"one of {tuple(METHODS)}"))
    for other in METHODS.values():
        for name in (n for n in other.own_options if n not in METHODS[kind].own_options):
            options.refuse(name, None, f"since it belongs to {other.name!r}")
    return METHODS[kind].create(options)
