"""A job's request: its inputs, their read options, and the settings that the user fixed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from dasklrr.config import ModelConfig, validate_setting, validate_setting_names
from dasklrr.errors import InputError, StoreError
from dasklrr.io import location
from dasklrr.io.location import Location
from dasklrr.io.options import ReadOptions
from dasklrr.store.run_store import RunStore
from dasklrr.types import Json

type LabelFiles = Location | Sequence[Location] | None
# A graph name with this prefix refers to an array in the data's AnnData file.
OBSP_PREFIX = "obsp/"


def merge_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Json:
    """Merge the settings `new` over `old`. A new `rank` or `lam` replaces both."""
    replaced = {"rank", "lam"} if new.keys() & {"rank", "lam"} else set()
    return {name: value for name, value in old.items() if name not in replaced} | dict(new)


def split_settings(user_params: Mapping[str, Any]) -> tuple[Json, Json]:
    """Validate `user_params`; return the model settings and the read options, as JSON values."""
    model_fields = {f.name: f for f in fields(ModelConfig)}
    option_fields = {f.name: f for f in fields(ReadOptions)}
    validate_setting_names(user_params, [*model_fields, *option_fields])
    settings, options = {}, {}
    for name, value in user_params.items():
        if name in model_fields:
            settings[name] = validate_setting(model_fields[name], value)
        elif option_fields[name].metadata["kind"] is not list:
            options[name] = validate_setting(option_fields[name], value)
        else:
            options[name] = list(map(str, value if isinstance(value, list | tuple) else [value]))
    ModelConfig(**settings)  # validates their combination
    return settings, options


def validate_read_options(user_params: Mapping[str, Any], command: str) -> Json:
    """Return `user_params` as read options. A model setting is an error: `command` fits none."""
    settings, options = split_settings(user_params)
    if settings:
        raise InputError(f"{command} fits no model, so {next(iter(settings))} cannot be set")
    return options


def resolve_label_files(labels: LabelFiles) -> list[str]:
    """Return the URLs of zero, one or several label files."""
    files = [labels] if isinstance(labels, str | os.PathLike) else labels or []
    return [location.resolve_location(file) for file in files]


def make_read_options(options: Mapping[str, Any]) -> ReadOptions:
    """Convert `options` from JSON values."""
    values: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
    return ReadOptions(**values)


@dataclass(frozen=True)
class Request:
    """The arguments of a job, as JSON values. The job record stores them under these names.

    Attributes
    ----------
    data, labels : str, list of str
        The URLs of the features and of the label files.
    options, settings : dict
        The fields of `ReadOptions` and of `ModelConfig` that the user set.
    n_clusters : int, "auto" or None
        None for a labelling.
    resolution : float
        The factor on an estimated number of clusters.
    graph, batch : str or None
        A precomputed graph to use instead of a learned one; the column of batch names.
    """

    data: str
    labels: list[str] = field(default_factory=list)
    options: Json = field(default_factory=dict)
    settings: Json = field(default_factory=dict)
    n_clusters: int | str | None = None
    resolution: float = 1.0
    graph: str | None = None
    batch: str | None = None

    def with_overrides(
        self, labels: LabelFiles, user_params: Mapping[str, Any], stage: str = ""
    ) -> Self:
        """Merge in `labels` and `user_params`. Any setting of `stage` discards its older ones."""
        user_params = dict(user_params)
        graph = user_params.pop("graph", None) or self.graph
        batch = user_params.pop("batch", None) or self.batch
        if graph and not str(graph).startswith(OBSP_PREFIX):
            graph = location.resolve_location(graph)
        settings, options = split_settings(user_params)
        options = self.options | options
        if batch:  # it is read, stored and written as a passthrough column
            options["show"] = list(dict.fromkeys([*options.get("show", []), batch]))
        stage_names = ModelConfig().get_stage_settings(stage).keys()
        discarded = stage_names if stage_names & settings.keys() else ()
        kept = {name: value for name, value in self.settings.items() if name not in discarded}
        return replace(
            self,
            labels=resolve_label_files(labels) or self.labels,
            options=options,
            settings=merge_settings(kept, settings),
            graph=graph and str(graph),
            batch=batch,
        )

    @property
    def inputs(self) -> list[str]:
        """The URLs of all input files."""
        graph = [self.graph] if self.graph and not self.graph.startswith(OBSP_PREFIX) else []
        return [self.data, *self.labels, *graph]

    def validate_store(self, store: str) -> None:
        """Raise if writing or garbage-collecting `store` could modify an input."""
        for url in self.inputs:
            if location.is_within(store, url) or location.is_within(url, store):
                raise InputError(
                    f"the store {store} overlaps the input {url}; name another with --store"
                )


def read_last_request(store: Location) -> Request:
    """Return the request of the latest job on `store`."""
    run_store = RunStore(store)
    if request := (run_store.read_job_record() or {}).get("request"):
        return Request(**request)
    raise StoreError(
        f'{run_store.url} has no data yet; run "dasklrr ingest DATA --store RUN" first'
    )
