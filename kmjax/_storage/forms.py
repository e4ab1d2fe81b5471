"""The ways in which a class states its stored form: as a node of a tree, or as named quantities.

The names in a form are part of the format. They stay when the classes behind them change.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import quote

from kmjax._runtime.precision import to_device
from kmjax._storage.archive import Archive, too_new
from kmjax._storage.points import get_points, put_points
from kmjax.data.batches import as_batch

# Arrays by name. "points" is a batch, and a quantity that is None is not stored.
Quantities = dict[str, Any]
# The walks that store the numbers of a tree under a name, and that put them into a `like`.
Put = Callable[[Archive, str, Any], None]
Get = Callable[[Archive, str, Any], Any]


class OwnForm(NamedTuple):
    """How a node is stored that is more than its children, or is rebuilt from another `like`.

    Attributes:
        cls: the class of the node.
        put: stores a node under a name, and hands its parts to the walk.
        get: gives the node that is stored under a name, from a `like`.
        is_stored: whether `get` serves a name and a `like`. By default it serves those of `cls`.
    """

    cls: type
    put: Callable[[Archive, str, Any, Put], None]
    get: Callable[[Archive, str, Any, Get], Any]
    is_stored: Callable[[Archive, str, Any], bool] | None = None


def below(name: str, label: Any) -> str:
    """The name of a child. One with the label None shares that of its parent."""
    return name if label is None else f"{name}/{quote(str(label), safe=' ')}"


def put_each(archive: Archive, name: str, children: dict[Any, Any], put: Put) -> None:
    for label, child in children.items():
        put(archive, below(name, label), child)


def get_each(archive: Archive, name: str, likes: dict[Any, Any], get: Get) -> list[Any]:
    return [get(archive, below(name, label), like) for label, like in likes.items()]


class Form(NamedTuple):
    """What set-up work leaves: its quantities, and the way back from them and some context."""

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
