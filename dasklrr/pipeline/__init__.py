"""The commands as functions: they read files, keep each stage in a run store and write a table.

Each runs on the current Dask client, if there is one, and returns its summary as JSON values.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Imported eagerly: the first import of the submodule `suggest` binds that name to the module,
# and this statement then rebinds it to the function.
from dasklrr.pipeline.suggest import suggest
from dasklrr.store.job_state import status

if TYPE_CHECKING:
    from dasklrr.pipeline.evaluation import evaluate
    from dasklrr.pipeline.jobs import cluster, graph, ingest, label, propagate, represent
    from dasklrr.pipeline.prediction import predict
    from dasklrr.pipeline.stored_run import open_run

__all__ = [
    "cluster",
    "evaluate",
    "graph",
    "ingest",
    "label",
    "open_run",
    "predict",
    "propagate",
    "represent",
    "status",
    "suggest",
]

_MODULES = {"evaluate": "evaluation", "predict": "prediction", "open_run": "stored_run"}


def __getattr__(name: str) -> Any:
    """Import the function `name` on first use, so that `status` loads no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'jobs')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
