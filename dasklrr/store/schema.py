"""Tags for the dataclasses in a store, and migrations from the tags of earlier releases."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from dasklrr.errors import StoreError

#: The loaded fields of a stored dataclass, with its tag under the key "$".
type Node = dict[str, Any]


class OutdatedError(StoreError):
    """A stored result that this release cannot rebuild. A job recomputes its stage."""


@dataclass(frozen=True)
class Schema:
    """The dataclass of each tag in `types`, and the `migrations` of nodes with retired tags.

    Only these classes are instantiated, so a store cannot choose what code runs.
    """

    types: Mapping[str, type] = field(default_factory=dict)
    migrations: Mapping[str, Callable[[Node], Node]] = field(default_factory=dict)

    def get_tag(self, result_type: type) -> str | None:
        """Return the tag of `result_type`, or None if it cannot be stored."""
        return next((tag for tag, known in self.types.items() if known is result_type), None)

    def build_instance(self, node: Node, url: str) -> Any:
        """Migrate `node`, which was read from `url`, and return it as its dataclass.

        Raises `OutdatedError` unless it then has exactly that class's fields.
        """
        while node["$"] in self.migrations:
            node = self.migrations[node["$"]](node)
        values = {name: value for name, value in node.items() if name != "$"}
        if (result_type := self.types.get(node["$"])) is None:
            problem = "is unknown to this one"
        elif mismatched := set(get_field_names(result_type)) ^ values.keys():
            problem = f"differs in {', '.join(sorted(mismatched))}"
        else:
            return result_type(**values)
        raise OutdatedError(
            f"{url} holds a {node['$']} of another release, which {problem}; "
            "upgrade dasklrr, or run the job again"
        )


def get_field_names(result_type: type) -> list[str]:
    """Return the names of the constructor's fields of the dataclass `result_type`."""
    return [declared.name for declared in fields(result_type) if declared.init]


def migrate_node(
    node: Node, tag: str, renames: Mapping[str, str | None] = {}, **added: Any
) -> Node:
    """Return `node` under `tag`, with the `added` fields. `renames` to None drop a field."""
    renamed = {renames.get(name, name): value for name, value in node.items()}
    return {name: value for name, value in renamed.items() if name} | added | {"$": tag}
