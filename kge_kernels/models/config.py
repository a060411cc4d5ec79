"""A model's constructor arguments as plain values, which ``torch.load(weights_only=True)`` accepts."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

#: The packages whose classes the constructors find by name.
_NAMED_CLASSES = ("torch.nn.modules.activation", "torch.nn.modules.linear", "kge_kernels.")


def snapshot(argument: Any) -> Any:
    """A copy that the caller's later changes do not reach. A slice of a tensor leaves its base behind."""
    if isinstance(argument, Tensor):
        return argument.detach().clone()
    if isinstance(argument, Mapping):
        return {key: snapshot(item) for key, item in argument.items()}
    if type(argument) in (list, tuple):
        return type(argument)(map(snapshot, argument))
    return argument


def plain_config(cls: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments that repeat the call ``cls(*args, **kwargs)``, defaults spelled out."""
    signature = _signature(cls)
    bound = signature.bind(None, *args, **kwargs)
    bound.apply_defaults()
    config: dict[str, Any] = {}
    for name, value in list(bound.arguments.items())[1:]:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            config.update(value)
        elif kind is not inspect.Parameter.VAR_POSITIONAL:
            config[name] = value
        elif value:
            raise TypeError(f"config needs named arguments, but {cls.__name__} got {value!r} as *{name}")

    # An argument x that comes with x_kwargs may be a name, a class or an instance.
    for name, value in list(config.items()):
        hinted = value if isinstance(value, type) else type(value)
        if hinted.__module__.startswith(_NAMED_CLASSES) and (
            f"{name}_kwargs" in signature.parameters or name == "regularizer"
        ):
            config[name] = hinted.__name__
            if value is not hinted:
                config[f"{name}_kwargs"] = constructor_arguments(value)
    return {name: _plain(name, value) for name, value in config.items()}


def constructor_arguments(instance: object) -> dict[str, Any]:
    """Those arguments of its class that an object keeps as attributes, as torch's activations all do."""
    names = _signature(type(instance)).parameters
    return {name: getattr(instance, name) for name in names if name in vars(instance)}


def _signature(cls: Any) -> inspect.Signature:
    return inspect.signature(cls.__init__)


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(
        f"config holds only plain values, and {name}={value!r} has no name to be found by; "
        "save the state_dict, and pass that argument yourself when you build the model again"
    )
