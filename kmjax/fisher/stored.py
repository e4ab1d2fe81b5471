"""The stored form of an information."""

import jax

from kmjax._runtime.holding import decode
from kmjax._runtime.precision import Wide, to_device
from kmjax._storage.archive import Archive
from kmjax._storage.forms import Quantities, get_form, put_form
from kmjax.density.model import Model
from kmjax.fisher.checks import Findings
from kmjax.fisher.routes import dense, diagonal, iterated, known, kronecker, woodbury
from kmjax.fisher.summing import Information

# A new metric needs one entry here, and a row in docs/format.md.
METRICS = {
    "diagonal": diagonal.DIAGONAL,
    "full": dense.FULL,
    "known": known.KNOWN,
    "woodbury": woodbury.WOODBURY,
    "kronecker": kronecker.KRONECKER,
    "iterated": iterated.ITERATED,
}
_FINDINGS = "rank", "log_mass", "mean_score", "error"


def put_information(archive: Archive, name: str, information: Wide[Information]) -> None:
    found = decode(information.value)
    put_form(archive, f"{name}/metric", METRICS, found.metric)
    archive.put(f"{name}/centre", found.centre)
    for figure in _FINDINGS:
        archive.put(f"{name}/diagnosis/{figure}", getattr(found.findings, figure))


def get_information(archive: Archive, name: str, model: Model) -> Wide[Information]:
    form, quantities = get_form(archive, f"{name}/metric", METRICS)
    figures: Quantities = jax.tree.map(to_device, archive.under(f"{name}/diagnosis"))
    centre = to_device(archive.get(key)) if (key := f"{name}/centre") in archive.arrays else None
    return Wide(Information(form.restore(quantities, model), centre, Findings(**figures)))
