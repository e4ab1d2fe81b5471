"""The stored form of a Nystrom approximation."""

import dataclasses

from kmjax._runtime.holding import decode
from kmjax._runtime.precision import Wide, to_device
from kmjax._storage.archive import Archive
from kmjax._storage.forms import Get, OwnForm, Put, get_each, put_each
from kmjax._storage.probes import note_probe, require_same_probe
from kmjax.kernels.stored import probe_of
from kmjax.ops.approximations import Nystrom


def _put(archive: Archive, name: str, k: Nystrom, put: Put) -> None:
    archive.note(name, type="Nystrom")
    put_each(archive, name, {"kernel": k.kernel, "landmarks": k.landmarks}, put)
    if k.whitener is not None:
        archive.put(f"{name}/whitener", decode(k.whitener).value)
        note_probe(archive, name, probe_of(k.kernel, k.landmarks))


def _get(archive: Archive, name: str, like: Nystrom, get: Get) -> Nystrom:
    archive.require_facts(name, type="Nystrom")
    parts = {"kernel": like.kernel, "landmarks": like.landmarks}
    (kernel, landmarks), whitener = get_each(archive, name, parts, get), None
    if f"{name}/whitener" in archive.arrays:
        whitener = Wide(to_device(archive.get(f"{name}/whitener")))
        require_same_probe(archive, name, lambda: probe_of(kernel, landmarks))
    return dataclasses.replace(like, kernel=kernel, landmarks=landmarks, whitener=whitener)


NYSTROM = OwnForm(Nystrom, _put, _get)
