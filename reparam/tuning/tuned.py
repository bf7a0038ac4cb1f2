"""A tuned model, and reading one from a file."""

from collections.abc import Callable
from typing import Any

from reparam import storage
from reparam.errors import ReparamError
from reparam.model.call import Call, signature_of
from reparam.pytree import Record, static
from reparam.target import Target
from reparam.transport.coordinates import Coordinates
from reparam.transport.transported import Transported
from reparam.tuning.report import TuningReport


class Tuning(Record, tag="Tuning"):
    """All that a tuned model holds besides the model itself."""

    coordinates: Coordinates
    report: TuningReport
    name: str = static()


class Tuned(Transported):
    """An ordinary NumPyro model, in coordinates where its posterior is nearly standard normal.

    Attributes:
        model: The plain model.
        report: A `TuningReport`.
    """

    def __init__(self, model: Callable, tuning: Tuning) -> None:
        super().__init__(model, tuning.coordinates, tuning.name)
        self.tuning, self.report = tuning, tuning.report

    def save(self, path: storage.PathLike) -> None:
        """Write the coordinates to a file that holds data and no code.

        Args:
            path: Where to write. `reparam.load` reads it.
        """
        storage.write(path, self.tuning)

    def __repr__(self) -> str:
        return repr(self.report)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def site_name(target: Target) -> str:
    """A name for a tuned model's one site, which the model does not use."""
    name = "tuned"
    while name in target.sites:
        name += "_"
    return name


def load(
    path: storage.PathLike,
    model: Callable | None = None,
    *,
    model_args: tuple = (),
    model_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Read a saved flow, or saved coordinates for `model`, whose latents must have the same shapes.

    Args:
        path: A file from a tuned model's `save`, or from `flows.save`.
        model: The plain model that was tuned, or None for a flow.
        model_args: Its positional arguments. If it needs some and has none, its latent sites are
            checked when it is run.
        model_kwargs: Its keyword arguments.

    Returns:
        The tuned model, or the flow.

    Raises:
        ReparamError: If the file is damaged or of a newer format, or its latents are not the
            model's.

    Example:
        >>> flows.save("log.npz", "log")
        >>> print(reparam.load("log.npz")(1.0))
        0.0
    """
    content = storage.read(path)
    if not isinstance(content, Tuning):
        if model is not None:
            raise ReparamError(f"{path} holds a flow, which needs no model. Call load(path).")
        return content
    if model is None:
        raise ReparamError(f"{path} holds coordinates and no code. Call load(path, model).")
    call = Call.of(model, model_args, model_kwargs)
    parameters = signature_of(model).parameters.values()
    needs_arguments = any(
        p.default is p.empty and p.kind < p.VAR_KEYWORD and p.kind != p.VAR_POSITIONAL
        for p in parameters
    )
    if call.args or call.kwargs or not needs_arguments:
        saved = {slot.name: slot.shape for slot in content.coordinates.layout.slots}
        target = Target.of(model, call.args, call.kwargs)
        now = {name: target.sites[name].shape for name in target.names("latent")}
        for name in saved | now:
            if saved.get(name) != now.get(name):
                then, here = (
                    f"has shape {s[name]}" if name in s else "is absent" for s in (saved, now)
                )
                raise ReparamError(
                    f"Site {name!r}: it {then} in {path}, and {here} in this model. Pass a model "
                    "and arguments with the same latents, or tune again."
                )
    return Tuned(model, content)
