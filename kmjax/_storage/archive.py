"""The file: an npz archive of named arrays, with a version and a table of contents."""

import contextlib
import dataclasses
import functools
import io
import json
import os
import shutil
import stat
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from kmjax._runtime.holding import is_key

# Raise this with any change that an earlier release would misread, and keep reading the old form.
VERSION = 1

FilePath = str | os.PathLike[str]
Facts = dict[str, Any]  # What JSON can hold of one part, such as its kind and its settings.

# What reading raises for bytes that are not a sound archive.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)


@dataclasses.dataclass
class Archive:
    """Arrays, and facts on the parts that they belong to, each under its path in the tree."""

    arrays: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    parts: dict[str, Facts] = dataclasses.field(default_factory=dict)
    unread: set[str] = dataclasses.field(default_factory=set)

    def put(self, name: str, x: Any) -> None:
        """Store a number or an array with all its digits. None is left out."""
        if x is None:
            return
        if isinstance(x, jax.core.Tracer):
            raise TypeError("km.save needs concrete values. Call it outside jit, grad and vmap.")
        array = np.asarray(jax.random.key_data(x) if is_key(x) else x)
        if jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4:
            array = array.astype(np.float32)  # The format has no bfloat16.
        if array.dtype.kind not in "biufc":
            raise TypeError(f"km.save stores numbers, but {name} holds {array.dtype} values.")
        if self.arrays.setdefault(name, array) is not array:
            raise ValueError(f"Two entries would both be named {name}. Rename one of their keys.")

    def note(self, name: str, /, **facts: Any) -> None:
        self.parts.setdefault(name, {}).update(facts)

    def facts(self, name: str) -> Facts:
        return self.parts.get(name, {})

    def require_facts(self, name: str, /, **own: Any) -> None:
        """Refuse a `like` of another type or with other settings. An older file may lack some."""
        saved = {"type": None} | self.facts(name)
        for fact in sorted(own.keys() & saved.keys(), key=lambda fact: fact != "type"):
            if saved[fact] != own[fact]:
                mismatch(f"{name} has {fact} {saved[fact]} in the file, but {own[fact]} in like")

    def get(self, name: str) -> np.ndarray:
        if name not in self.arrays:
            mismatch(f"like has {name}, which the file lacks")
        self.unread.discard(name)
        return self.arrays[name]

    def under(self, name: str) -> dict[str, np.ndarray]:
        """The arrays that lie directly under a path, by the last parts of their names."""
        names = (key.rpartition("/") for key in self.arrays)
        return {last: self.get(f"{name}/{last}") for first, _, last in names if first == name}

    def write(self, path: FilePath) -> None:
        """Replace the file in one step, so that a failure leaves what was there."""
        target = Path(path).resolve()
        if not target.parent.is_dir():
            raise FileNotFoundError(
                f"There is no folder {target.parent} to save in. Make it first."
            )
        contents = json.dumps({"entries": list(self.arrays), "parts": self.parts})
        entries: dict[str, Any] = {"kmjax_format": VERSION, "contents": contents, **self.arrays}
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        # The draft is created with the mode of the old file, so nobody else can open it meanwhile.
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666
        try:
            with open(draft, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                np.savez(file, **entries)
                file.flush()
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    @staticmethod
    def read(path: FilePath) -> "Archive":
        with Path(path).open("rb") as file:
            try:
                zipped = zipfile.ZipFile(file)
                if (version := int(_entry(zipped, "kmjax_format"))) <= VERSION:
                    contents = json.loads(str(_entry(zipped, "contents")))
                    arrays = {name: _entry(zipped, name) for name in contents["entries"]}
                    return Archive(arrays, contents["parts"], set(arrays))
            except _DAMAGE as error:
                raise ValueError(
                    f"{path} is cut short or damaged, or km.save did not write it ({error})."
                ) from error
        too_new(f"{path} has format version {version}, and this kmjax reads up to {VERSION}")


def _entry(zipped: zipfile.ZipFile, name: str) -> np.ndarray:
    """An array, whose checksum is verified before any of it is parsed."""
    return np.lib.format.read_array(io.BytesIO(zipped.read(f"{name}.npy")), allow_pickle=False)


def too_new(reason: str) -> NoReturn:
    raise ValueError(f"{reason}. A newer kmjax wrote it: upgrade to load it.")


def mismatch(reason: str) -> NoReturn:
    raise ValueError(
        f"The file does not match like: {reason}. Build like as the saved object was built; for a "
        "posterior, pass its kernel."
    )
