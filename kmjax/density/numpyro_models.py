"""The log-density of a NumPyro model, with its priors left out and its latent sites integrated."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.holding import require_function
from kmjax._runtime.transforms import usual_promotion
from kmjax.data.batches import is_padded
from kmjax.density.continuous import Continuous
from kmjax.density.discrete import Finite
from kmjax.density.distributions import kind_of, log_probs, unwrapped
from kmjax.density.gaussian import Gaussian
from kmjax.density.marginal import marginal
from kmjax.density.model import LogDensity
from kmjax.extras import needs
from kmjax.params.domains import unwrap

Arguments = dict[str, Any]
# The most combinations of the values of discrete latent sites that are summed over.
_MOST_VALUES = 4096
_NORMALS = "Normal", "MultivariateNormal", "LowRankMultivariateNormal"


def from_numpyro(model: Callable[..., Any], grouped: bool = False) -> LogDensity:
    """The log-density `(theta, point)` of a NumPyro model, for `mle` and for kernels.

    A point is a dict of the model's arguments, the observations among them, for one row. The model
    gets them as a batch of one. theta is a dict of sites, whose priors are left out. A latent site
    that theta lacks is integrated out for each point, as by `marginal`.

    Args:
        model: a function with `numpyro.sample` statements, whose rows are independent given theta.
            Bind arguments that have no rows with `functools.partial`.
        grouped: whether a point holds the rows of a whole group, for which `model` is written.
            Every site that theta lacks then belongs to that group. Groups of different sizes come
            from `km.pad`.
    """
    with needs("numpyro"):
        import numpyro  # noqa: F401
    return functools.partial(_log_density, require_function(model, "model"), bool(grouped))


class _Site(NamedTuple):
    """What a trace shows of a site.

    Attributes:
        role: "observed", "latent", "param" or another of NumPyro's types of site.
        shape: that of its value.
        terms: the shape of its log-probabilities.
        free: for a real latent site, the shape of its value without constraints.
        values: for a discrete latent site, how many values each entry takes, or 0 for no end.
    """

    role: str
    shape: tuple[int, ...]
    terms: tuple[int, ...] = ()
    family: str = ""
    free: tuple[int, ...] | None = None
    values: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape if self.free is None else self.free)


def _trace(model: Any, arguments: Arguments, value_of: Callable[[Any], Any]) -> dict[str, Any]:
    """The sites of one run, in which `value_of` gives each that is not observed."""
    from numpyro import handlers

    is_open = lambda site: (
        site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])
    )
    given = handlers.substitute(model, substitute_fn=lambda x: value_of(x) if is_open(x) else None)
    return handlers.trace(given).get_trace(**arguments)


def _outline(model: Any, arguments: Arguments, theta: Mapping[str, Any]) -> dict[str, _Site]:
    """The sites of the model for arguments of these shapes."""
    from numpyro.distributions import biject_to

    found: dict[str, _Site] = {}

    def describe(site: Any) -> _Site:
        if site["type"] != "sample":
            return _Site(site["type"], jnp.shape(site["value"]))
        fn, shape = site["fn"], jnp.shape(site["value"])
        terms, base = log_probs(fn, site["value"]).shape, unwrapped(fn)[0]
        described = _Site(
            "observed" if site["is_observed"] else "latent", shape, terms, kind_of(base)
        )
        if site["is_observed"] or (
            site["name"] in theta and np.size(theta[site["name"]]) == math.prod(shape)
        ):
            return described
        if not fn.support.is_discrete:
            return described._replace(free=biject_to(fn.support).inverse_shape(shape))
        return described._replace(
            values=len(base.enumerate_support(False)) if base.has_enumerate_support else 0
        )

    def any_value(site: Any) -> Any:
        if site["type"] == "param":
            return theta.get(site["name"])
        shape = site["kwargs"]["sample_shape"] + site["fn"].shape()
        return jnp.zeros(shape, int if site["fn"].support.is_discrete else float)

    def run(arguments: Arguments) -> None:
        found.update((name, describe(x)) for name, x in _trace(model, arguments, any_value).items())

    jax.eval_shape(run, arguments)
    return found


def _rows_of(point: Any, grouped: bool) -> tuple[Arguments, Arguments, Array | None]:
    """The model's arguments, their shapes with one row more, and which rows are real."""
    if not isinstance(point, Mapping):
        raise TypeError(
            "A point of a NumPyro model is a dict of its arguments, so pass a batch such as "
            '{"x": X, "y": y}. For a frame, that is {name: frame[name] for name in frame.columns}.'
        )
    masks = [x.mask for x in point.values() if is_padded(x)]
    arguments = {name: x.values if is_padded(x) else jnp.asarray(x) for name, x in point.items()}
    if not grouped:
        if masks:
            raise TypeError(
                "Padded points are groups of rows. Use from_numpyro(model, grouped=True)."
            )
        arguments = {name: x[None] for name, x in arguments.items()}
    longer = {
        name: jax.ShapeDtypeStruct((len(x) + 1, *x.shape[1:]), x.dtype)
        for name, x in arguments.items()
        if not grouped or is_padded(point[name])
    }
    return arguments, arguments | longer, masks[0] if masks else None


@usual_promotion()
def _log_density(model: Any, grouped: bool, theta: Any, point: Any) -> Array:
    if not isinstance(theta := unwrap(theta), Mapping):
        raise TypeError(f"theta must be a dict of the model's sites, got {type(theta).__name__}.")
    theta = {name: jnp.asarray(value) for name, value in theta.items()}
    arguments, more, mask = _rows_of(point, grouped)
    sites = _outline(model, arguments, theta)
    try:
        longer = _outline(model, more, theta) if mask is not None or not grouped else sites
    except (TypeError, ValueError) as error:
        error.add_note("The model must take any number of rows: size its plate by an argument.")
        raise
    if unknown := theta.keys() - sites.keys():
        raise ValueError(f"theta has {min(unknown)!r}, but the model's sites are {list(sites)}.")
    if not any(site.role == "observed" for site in sites.values()):
        raise ValueError("The model observes no site. Put the observations into each point too.")
    latent, axes = {}, {}
    for name, site in sites.items():
        is_by_row = site.shape != longer[name].shape
        fits = name in theta and theta[name].size == math.prod(site.shape)
        if site.role == "latent" and not fits:
            # An MCMC's draws hold the latent sites of its own rows, which new rows do not share.
            if name in theta and not is_by_row:
                raise ValueError(
                    f"The site {name!r} has shape {site.shape}, but in theta {theta[name].shape}."
                )
            if not (grouped or is_by_row):
                raise ValueError(
                    f"The latent site {name!r} is shared between points, so it cannot be "
                    "integrated out of each. Put it into theta. If it belongs to a group of rows, "
                    "write the model for one group and use grouped=True."
                )
            latent[name] = site
        if site.role == "observed" and mask is not None:
            axes[name] = _axis_of_rows(name, site, longer[name])
    _require_integrable(latent, [site for site in sites.values() if site.role == "observed"])
    return _integrated(model, latent, axes, theta, (arguments, mask))


def _require_integrable(latent: dict[str, _Site], observed: list[_Site]) -> None:
    real = {name: site for name, site in latent.items() if site.free is not None}
    discrete = {name: site for name, site in latent.items() if site.free is None}
    if not 0 < math.prod(site.values**site.size for site in discrete.values()) <= _MOST_VALUES:
        raise ValueError(
            f"The latent sites {list(discrete)} cannot be integrated out, as they take more than "
            f"{_MOST_VALUES:,} values. Put them into theta."
        )
    is_normal = all(site.family in _NORMALS for site in (*real.values(), *observed))
    if (size := sum(site.size for site in real.values())) > 3 and not is_normal:
        raise ValueError(
            f"The latent sites {list(real)} cannot be integrated out: they have {size} "
            "coordinates, and more than 3 need a linear Normal model. Put some into theta."
        )


def _axis_of_rows(name: str, site: _Site, longer: _Site) -> int:
    axes = np.flatnonzero(np.not_equal(site.terms, longer.terms))
    if len(axes) != 1:
        raise ValueError(
            f"The site {name!r} has no log-probability for each row, so padding cannot be left out "
            "of it. Pass plain arrays with a mask among them, and apply that in the model."
        )
    return int(axes[0])


def _integrated(
    model: Any, latent: dict[str, _Site], axes: dict[str, int], theta: Any, point: Any
) -> Array:
    """The sum over the discrete latent sites of the integral over the real ones."""
    from numpyro.distributions import biject_to

    sizes = {name: site.size for name, site in latent.items()}
    real = [name for name, site in latent.items() if site.free is not None]
    size = sum(sizes[name] for name in real)
    number = math.prod(x.values ** sizes[name] for name, x in latent.items() if x.free is None)

    def joint(given: tuple[Any, Array | None], z: Array | None, point: Any) -> Array:
        (theta, code), (arguments, mask), log_volumes = given, point, []

        def value_of(site: Any) -> Any:
            nonlocal z, code
            if (name := site["name"]) not in latent:
                if site["type"] == "param":
                    return theta.get(name)
                value = theta[name].reshape(site["kwargs"]["sample_shape"] + site["fn"].shape())
                return value.astype(int) if site["fn"].support.is_discrete else value
            if name in real:
                assert z is not None
                free, z = z[: sizes[name]].reshape(latent[name].free), z[sizes[name] :]
                value = (transform := biject_to(site["fn"].support))(free)
                log_volumes.append(transform.log_abs_det_jacobian(free, value).sum())
                return value
            assert code is not None
            base = latent[name].values
            digits, code = (
                code // base ** np.arange(sizes[name]) % base,
                code // base ** sizes[name],
            )
            return (
                unwrapped(site["fn"])[0]
                .enumerate_support(False)
                .ravel()[digits]
                .reshape(latent[name].shape)
            )

        total = jnp.zeros(())
        for name, site in _trace(model, arguments, value_of).items():
            if name in latent or site.get("is_observed"):
                logs = log_probs(site["fn"], site["value"])
                if name in axes:
                    logs = jnp.where(mask, jnp.moveaxis(logs, axes[name], -1), 0)
                total += jnp.sum(logs if site["scale"] is None else logs * site["scale"])
        return total + sum(log_volumes)

    inner: Any = lambda given, point: joint(given, None, point)
    if real:
        inner = marginal(joint, Continuous([-np.inf] * size) if size <= 3 else Gaussian(size))
    if len(real) == len(latent):
        return inner((theta, None), point)
    return marginal(lambda theta, code, x: inner((theta, code), x), Finite(range(number)))(
        theta, point
    )
