"""Constructors and parameter documentation, generated from the declarations of the settings."""

import inspect
import textwrap
from dataclasses import KW_ONLY, Field, fields, make_dataclass
from functools import wraps
from typing import Any, dataclass_transform

import numpy as np

from dasklrr.config import ModelConfig, format_default, validate_setting_names


@dataclass_transform(eq_default=False)
def generate_init[T](cls: type[T]) -> type[T]:
    """Give `cls` a dataclass-style `__init__` that raises `InputError` for an unknown keyword.

    The parameters are the annotations of `cls`, then those of its base classes as keyword-only.
    An inherited setting defaults to None. Like a setting group, `cls` does not become a dataclass.
    It must have no scikit-learn base class: type checkers accept any argument if one is untyped.
    """
    annotations = dict(inspect.get_annotations(cls))
    annotations.setdefault("_", KW_ONLY)
    for base in reversed(cls.__mro__[1:]):
        annotations |= {
            k: v for k, v in inspect.get_annotations(base).items() if k not in annotations
        }
    parameters: list[Any] = []
    for name, annotation in annotations.items():
        if isinstance(getattr(cls, name, None), Field):
            setattr(cls, name, None)
        if getattr(annotation, "__parameters__", ()):
            annotation = annotation[None]  # the type of an unset value
        parameters.append((name, annotation, getattr(cls, name, None)))
    init = make_dataclass(cls.__name__, parameters, module=cls.__module__).__init__
    names = [name for name in annotations if name != "_"]

    @wraps(init)
    def validate_and_init(self: T, *args: Any, **kwargs: Any) -> None:
        validate_setting_names(kwargs, names)
        init(self, *args, **kwargs)

    cls.__init__ = validate_and_init
    return cls


@generate_init
class CommonParameters:
    """The parameters of every estimator that are not fields of `ModelConfig`."""

    _: KW_ONLY
    normalize: bool | None = None
    random_state: int | np.random.RandomState | None = 0
    verbose: bool = False


def add_settings_to_docstring[T](cls: type[T]) -> type[T]:
    """Add the settings that the docstring of `cls` omits to it, as "Other Parameters"."""
    head, heading, tail = inspect.cleandoc(cls.__doc__ or "").partition("Attributes\n---")
    lines = ["Other Parameters", "-" * 16]
    for setting in fields(ModelConfig):
        if hasattr(cls, setting.name) and f"\n{setting.name} : " not in head:
            kind = setting.metadata["kind"]
            is_choice = isinstance(kind, tuple)
            type_name = (
                "{" + ", ".join(f'"{c}"' for c in kind) + "}" if is_choice else kind.__name__
            )
            text = setting.metadata["help"] + format_default(setting)
            lines += [f"{setting.name} : {type_name}, optional"]
            lines += textwrap.wrap(text, 96, initial_indent="    ", subsequent_indent="    ")
    cls.__doc__ = head + "\n".join(lines) + "\n\n" + heading + tail
    return cls
