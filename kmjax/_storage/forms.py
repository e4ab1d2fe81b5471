"""What set-up work leaves, to and from the named quantities that are stored.

These names are part of the format. They stay as they are when the classes behind them change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kmjax._runtime.precision import (
    to_device,
)
from kmjax._storage.archive import Archive, too_new
from kmjax._storage.points import get_points, put_points
from kmjax.data.batches import as_batch

# Arrays by name. "points" is a batch, and a quantity that is None is not stored.
Quantities = dict[str, Any]


class Form(NamedTuple):
    """How one class is stored: its quantities, and the way back from them and some context."""

    cls: type
    quantities: Callable[[Any], Quantities]
    restore: Callable[..., Any]


def put_form(archive: Archive, name: str, forms: dict[str, Form], part: Any) -> None:
    (kind,) = (kind for kind, form in forms.items() if type(part) is form.cls)
    archive.note(name, kind=kind)
    for key, value in forms[kind].quantities(part).items():
        if key == "points":
            put_points(archive, f"{name}/{key}", value)
        else:
            archive.put(f"{name}/{key}", value)


def get_form(archive: Archive, name: str, forms: dict[str, Form]) -> tuple[Form, Quantities]:
    if (kind := archive.facts(name)["kind"]) not in forms:
        too_new(f"The file's {name} is of the unknown kind {kind!r}")
    quantities = {key: to_device(value) for key, value in archive.under(name).items()}
    if "points" in quantities or archive.facts(f"{name}/points"):
        quantities["points"] = get_points(archive, f"{name}/points", as_batch)
    return forms[kind], quantities
