"""Snapshots of kernels."""

import equinox as eqx
import jax
from jax.sharding import Mesh

from kmjax._runtime.checks import checked
from kmjax._runtime.devices import spread_over
from kmjax._runtime.holding import decode, pin
from kmjax._runtime.transforms import detached
from kmjax.kernel import Kernel, as_kernel, set_up
from kmjax.kernels.seals import Seal, seal_field, sealed
from kmjax.kernels.tying import untied
from kmjax.params.domains import reference, require_domains
from kmjax.plans.base import Plan


class Frozen(Kernel):
    """A kernel with its set-up work done, and with all its arrays pinned."""

    kernel: Kernel = reference()
    seal: Seal | None = seal_field()

    def __repr__(self) -> str:
        return f"freeze({self.kernel!r})"

    def thawed(self) -> Kernel:
        """The kernel inside, with its arrays as leaves that have no derivatives."""
        return detached(decode(self.kernel))

    def _plan(self) -> Plan:
        return self.thawed()._plan()


@checked
def freeze(k: Kernel, *, mesh: Mesh | None = None) -> Kernel:
    """A snapshot of `k` with its set-up work, such as the Fisher information, done once.

    Nothing in it is trainable. It stays differentiable in the points. With a `mesh`, its devices
    share the points behind the information.
    """
    require_domains(as_kernel(k))
    with spread_over(mesh):
        return snapshot(set_up(untied(detached(k))))


def snapshot(k: Kernel) -> Frozen:
    """The frozen form of a kernel whose set-up work is done."""
    is_number = lambda x: eqx.is_array(x) or isinstance(x, float)
    return sealed(Frozen(jax.tree.map(lambda x: pin(x) if is_number(x) else x, k)))
