"""Commands and flags. The flags and TOML keys of settings come from their declarations."""

import argparse
import sys
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn, override

import dasklrr
from dasklrr.config import ModelConfig, format_default, validate_setting_names
from dasklrr.errors import InputError
from dasklrr.io.options import ReadOptions
from dasklrr.pipeline.request import merge_settings, split_settings

COMMANDS = {
    "label": "label every row of DATA from a few labels",
    "cluster": "group the rows of DATA into clusters",
    "ingest": "copy DATA into a store: the first stage of label",
    "represent": "run a store's stages up to the representation",
    "graph": "run a store's stages up to the graph",
    "propagate": "run a store's stages up to label propagation",
    "predict": "label new rows from a stored run",
    "status": "show the progress of a store's latest job",
    "report": "write one HTML page on a stored run",
    "suggest": "list the rows to label: the first of DATA, the next of a run, or an audit",
    "evaluate": "measure a run on an audit, and find the rows that are safe to accept",
}
JOB_COMMANDS = ("label", "cluster", "ingest", "represent", "graph", "propagate")
# Commands that read users' files and fit no model.
INFERENCE_COMMANDS = ("predict", "suggest", "evaluate")
EXECUTOR_COMMANDS = (*JOB_COMMANDS, *INFERENCE_COMMANDS)
EXECUTION_OPTIONS: dict[str, dict[str, Any]] = {
    "workers": {"metavar": "N", "type": int, "help": "start N worker processes on this machine"},
    "memory_limit": {"metavar": "SIZE", "help": "of each worker, or else of this process: 2GB"},
    "scheduler": {"metavar": "ADDRESS", "help": "use a running Dask cluster: tcp://host:8786"},
}
_SETTING_NAMES = [setting.name for setting in (*fields(ModelConfig), *fields(ReadOptions))]
_AUTO_HELP = (
    "A setting whose default is auto is chosen from the data. If you name the model (with "
    "--representation, --lam, --error or --solver), it takes the value after auto."
)
_STAGE_TITLES = {"represent": "representation", "graph": "graph", "propagate": "propagation"}


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        message = message.replace("required: DATA", "required: DATA, before --labels")
        self.exit(2, f'error: {message}; see "{self.prog} --help"\n')


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the "command" in `argv` and its arguments. Flags override the TOML file."""
    argv = sys.argv[1:] if argv is None else argv
    arguments = vars(_build_parser(argv).parse_args(argv))
    for name in (f.name for f in fields(ReadOptions) if f.metadata["kind"] is list):
        if name in arguments:
            arguments[name] = [part for item in arguments[name] for part in item.split(",")]
    if path := arguments.pop("config", None):
        settings = _read_config(path)
        execution = {name: settings.pop(name) for name in EXECUTION_OPTIONS if name in settings}
        if arguments["command"] in INFERENCE_COMMANDS:
            _, settings = split_settings(settings)
        if "workers" in arguments:
            execution.pop("scheduler", None)
        if "scheduler" not in arguments:
            settings |= execution
        arguments = merge_settings(settings, arguments)
    split_settings({name: arguments[name] for name in arguments.keys() & _SETTING_NAMES})
    return arguments


def _read_config(path: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    settings = {key.replace("-", "_"): value for key, value in document.items()}
    validate_setting_names(settings, [*_SETTING_NAMES, *EXECUTION_OPTIONS])
    return settings


def _build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="dasklrr", description=dasklrr.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"dasklrr {dasklrr.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:], allow_abbrev=False
        )
        if name not in argv:  # declaring every command's flags is slow
            continue
        _add_command_arguments(command, name)
        files = " ".join(command.format_usage().partition("[-h]")[2].split())
        # DATA is shown first, because --labels would consume it.
        data = " DATA" if files.endswith(" DATA") else ""
        command.usage = f"%(prog)s{data} {files.removesuffix(data)} [options]"
        _add_options(command, name, "--help-all" in argv)
    return parser


def _add_command_arguments(parser: argparse.ArgumentParser, name: str) -> None:
    add, writes_table = parser.add_argument, name in ("label", "cluster")
    if name in ("label", "cluster", "ingest", "predict"):
        add("data", metavar="DATA", help="feature vectors, one a sample: a path or URL")
    if name == "suggest":
        add("data", metavar="DATA", nargs="?", help="feature vectors that have no labels yet")
    if name in (*JOB_COMMANDS, "evaluate"):
        text = "ids and labels, in the columns id,label; a later file corrects an earlier one"
        required = name == "evaluate"
        add("--labels", metavar="FILE", nargs="+", action="extend", required=required, help=text)
    if name == "cluster":
        text = "how many clusters (default: auto, which finds the number)"
        add("--n-clusters", metavar="K", type=_parse_n_clusters, default="auto", help=text)
        text = "without K: 2 gives twice as many clusters as are found, 0.5 half as many"
        add("--resolution", metavar="X", type=float, default=argparse.SUPPRESS, help=text)
    if writes_table or name in ("propagate", "predict"):
        text = ".csv, .parquet, or .h5ad for a copy of an AnnData input with the results in it"
        add("--out", metavar="TABLE", required=name != "propagate", help=text)
    if name in ("label", "propagate", "predict"):
        add("--probabilities", action="store_true", help="add a column for each class to TABLE")
    text = "the run store" + " (default: TABLE with the suffix .zarr)" * writes_table
    add("--store", metavar="RUN", required=not writes_table and name != "suggest", help=text)
    if name == "report":
        add("--out", metavar="PAGE", default="report.html", help="(default: %(default)s)")
    if name == "suggest":
        add("--out", metavar="TABLE", default="suggestions.csv", help="(default: %(default)s)")
        add("--count", metavar="N", type=int, default=20, help="rows (default: %(default)s)")
        add("--audit", action="store_true", help="sample the rows uniformly, for evaluate")
        add("--seed", metavar="N", type=int, default=argparse.SUPPRESS, help="random seed")
    if name == "evaluate":
        text = "required precision of the accepted rows (default: %(default)s)"
        add("--precision", metavar="X", type=float, default=0.95, help=text)
        add("--out", metavar="TABLE", help="the run's table, with the column accepted")


def _parse_n_clusters(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _add_options(parser: argparse.ArgumentParser, name: str, show_all: bool) -> None:
    """Add the options of the command `name`. The help lists model settings only if `show_all`."""
    add = parser.add_argument
    add("--json", action="store_true", help="print the summary as JSON")
    if name != "status":
        add("--verbose", action="store_true", help="log the job and any stages to stderr")
    if name in EXECUTOR_COMMANDS:
        add("--quiet", action="store_true", help="show no progress")
        add("--config", metavar="TOML", help="read settings from this file")
        _add_settings(parser, "reading files", fields(ReadOptions))
        group = parser.add_argument_group("execution (default: in this process, on all cores)")
        for key, options in EXECUTION_OPTIONS.items():
            group.add_argument(_format_flag(key), default=argparse.SUPPRESS, **options)
    if name in JOB_COMMANDS:
        text = "use this graph: a matrix (.npz), an edge list, .h5ad, or obsp/NAME of DATA"
        add("--graph", metavar="FILE", help=text)
        text = "column of DATA that names each row's batch; batch effects are removed"
        add("--batch", metavar="NAME", help=text)
        add("--help-all", action="help", help="also list the model's settings")
        parser.epilog = _AUTO_HELP if show_all else "The model is chosen from the data."
        for stage, title in _STAGE_TITLES.items():
            settings = [f for f in fields(ModelConfig) if f.metadata["stage"] == stage]
            _add_settings(parser, title, settings, show_all)


def _add_settings(
    parser: argparse.ArgumentParser, title: str, settings: Iterable[Field[Any]], show: bool = True
) -> None:
    group = parser.add_argument_group(title)
    for setting in settings:
        kind, text = setting.metadata["kind"], setting.metadata["help"].replace("%", "%%")
        options: dict[str, Any] = {"metavar": {int: "N", float: "X"}.get(kind, "NAME")}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is list:
            options |= {"action": "extend", "nargs": "+"}
        elif isinstance(kind, tuple):
            text += f": {' | '.join(kind)}"
        else:
            options["type"] = kind
        text = text + format_default(setting) if show else argparse.SUPPRESS
        flag = _format_flag(setting.name)
        group.add_argument(flag, default=argparse.SUPPRESS, help=text, **options)


def format_flags(settings: dict[str, Any]) -> str:
    """Return `settings` as command-line flags."""
    flags = []
    for name, value in settings.items():
        flag = _format_flag(f"no_{name}" if value is False else name)
        flags.append(flag if isinstance(value, bool) else f"{flag} {value}")
    return " ".join(flags)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
