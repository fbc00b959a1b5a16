"""The stages and ownership of a store: manifests, commits, takeover and garbage collection.

A job writes only into version directories named by its own random tokens, and commits one by
replacing a single small manifest. Concurrent jobs thus cannot modify a committed chunk.
"""

import os
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from dasklrr.errors import StorageUnreachableError, StoreError
from dasklrr.io import location
from dasklrr.io.directory import StorageDirectory
from dasklrr.io.location import Location
from dasklrr.io.permissions import Permissions
from dasklrr.store.groups import read_group, write_group
from dasklrr.types import Json

FORMAT = 1
JOB = "job"
# The lease of a reader that was killed expires after this many seconds.
LEASE_SECONDS = 3600
_LEASE_PREFIX = "reader."
_VERSION = re.compile(r"v[0-9a-f]{12}")


class CorruptDataError(StoreError):
    """A stored file, whose URL is the only argument, is missing or fails its checksum."""

    def __str__(self) -> str:
        stage = re.sub(rf"(.*)/{_VERSION.pattern}/.*", r"\1", self.args[0])
        return f"{self.args[0]} is missing or damaged; delete {stage} and run the job again"


class ModelReplacedError(CorruptDataError):
    """A missing file, whose URL is the only argument, of a result that the store no longer uses."""

    def __str__(self) -> str:
        store = re.sub(rf"(.*)/[^/]+/{_VERSION.pattern}/.*", r"\1", self.args[0])
        return (
            f"a newer job replaced the model in {store} while it was being read; "
            "run this again to use the new model"
        )


def classify_missing_file(url: str) -> CorruptDataError:
    """Return the error for the missing or corrupt file at `url`, given its store's state now."""
    if match := re.fullmatch(rf"(.*)/([^/]+)/({_VERSION.pattern})/.*", url):
        store_url, stage, version = match.groups()
        store = RunStore(store_url)
        model = (store.read_job_record() or {}).get("model") or {}
        manifests = store.read_manifest(stage), model.get("stages", {}).get(stage)
        if model and version not in {manifest["version"] for manifest in manifests if manifest}:
            return ModelReplacedError(url)
    return CorruptDataError(url)


class RunStore:
    """An existing store. Anyone may read it; a job calls `acquire_ownership` before it writes.

    Parameters
    ----------
    store : path or URL
        The location of the store.
    create : bool, default=False
        Create the store if the location is missing or empty.
    inputs : collection of str
        Restrict access to a new or existing local store to the users who can read these paths.

    Raises
    ------
    StoreError
        If there is no store at the location, or its format is newer than `FORMAT`.
    """

    def __init__(
        self, store: Location, *, create: bool = False, inputs: Collection[str] = ()
    ) -> None:
        self.url = location.resolve_location(store)
        self.root = StorageDirectory(self.url)
        #: The directory of this job's record, after `acquire_ownership`.
        self.job: StorageDirectory | None = None
        is_remote = location.is_remote(self.url)
        is_file = not is_remote and os.path.lexists(self.url) and not os.path.isdir(self.url)
        if not is_file and not self.root.list_names():
            if not create:
                raise StoreError(f'there is no run at {self.url}; run "dasklrr label" first')
            if not is_remote:
                with location.translate_io_errors(self.url, "write to"):
                    Permissions.from_inputs(inputs, self.url).make_directory(self.url)
            write_group(self.root, {"dasklrr_format": FORMAT})
        version = None if is_file else (read_group(self.root) or {}).get("dasklrr_format")
        if version is None:
            raise StoreError(
                f"{self.url} is not a dasklrr store and was not modified; pass another --store"
            )
        if version > FORMAT:
            raise StoreError(
                f"{self.url} has store format {version} and this dasklrr reads up to {FORMAT}; "
                "upgrade dasklrr"
            )
        if inputs and not is_remote:
            with location.translate_io_errors(self.url, "restrict access to"):
                Permissions.from_inputs(inputs, self.url).restrict_tree(self.url)

    def read_manifest(self, stage: str, version: str | None = None) -> Json | None:
        """Return the latest manifest of `stage`, or that of `version`; None if it is invalid.

        Its "version" is the name of the directory that holds the arrays.
        """
        manifest = read_group(self.root / stage)
        if version and (manifest or {}).get("version") != version:
            manifest = read_group(self.root / stage / version)
        return manifest if manifest and manifest.get("version") else None

    def get_version_directory(self, stage: str, manifest: Json) -> StorageDirectory:
        """Return the directory that holds the arrays of `manifest`."""
        return self.root / stage / manifest["version"]

    def read_job_record(self) -> Json | None:
        """Return the state record of the latest job, or None."""
        owner = self.read_manifest(JOB)
        return owner and read_group(self.get_version_directory(JOB, owner))

    def acquire_ownership(self, make_record: Callable[[Json], Json]) -> None:
        """Become the owner, with the job record `make_record(previous owner's record)`.

        There is no lock: an older job fails at its next commit. It may have just completed a model,
        so its record is read again after the takeover, when it can no longer delete anything.
        """
        owner, self.job = self.read_manifest(JOB), self.create_version(JOB)

        def inherit_record() -> None:
            previous = owner and read_group(self.get_version_directory(JOB, owner))
            self.write_job_record(make_record(previous or {}))

        inherit_record()
        write_group(self.root / JOB, {"version": self.job.name})
        inherit_record()

    def write_job_record(self, record: Json) -> None:
        """Replace this job's record."""
        assert self.job is not None
        write_group(self.job, record)

    def check_owner(self) -> None:
        """Raise `StoreError` if a newer job has acquired ownership."""
        assert self.job is not None
        owner = self.read_manifest(JOB)
        if owner and owner["version"] != self.job.name:
            raise StoreError(
                f"a newer job has taken over {self.url}, so this one stopped; "
                "give each job its own --store"
            )

    def create_version(self, stage: str) -> StorageDirectory:
        """Return a new, empty version directory for one attempt at `stage`."""
        if (self.root / stage).read("zarr.json") is None:
            write_group(self.root / stage, {"version": None})
        directory = self.root / stage / f"v{secrets.token_hex(6)}"
        write_group(directory, {})
        return directory

    def commit_version(self, stage: str, directory: StorageDirectory, manifest: Json) -> Json:
        """Make `directory`, from `create_version`, the result of `stage`; return its manifest.

        The replaced manifest moves into its version directory, where readers can still find it.
        """
        self.check_owner()
        if previous := self.read_manifest(stage):
            write_group(self.get_version_directory(stage, previous), previous)
        manifest = {"version": directory.name, **manifest}
        write_group(self.root / stage, manifest)
        return manifest

    @contextmanager
    def lease_versions(self, versions: Collection[str]) -> Iterator[None]:
        """Prevent jobs from deleting the stage `versions` while a reader is in this context.

        A store that the reader cannot write to is read without a lease.
        """
        lease = self.root / f"{_LEASE_PREFIX}{secrets.token_hex(6)}"
        try:
            write_group(lease, {"versions": [*versions], "expires": time.time() + LEASE_SECONDS})
        except StorageUnreachableError:
            raise
        except StoreError:
            pass
        try:
            yield
        finally:
            with suppress(StoreError):  # it expires
                lease.remove()

    def collect_garbage(self, protected: Collection[str] = ()) -> None:
        """Delete the versions that are not a stage's latest result, `protected` or leased.

        Versions are listed before ownership is checked, so none of a newer job is deleted.
        """
        unused, protected = [], set(protected)
        directories = [self.root / name for name in self.root.list_names() if name != "zarr.json"]
        leases = [
            directory for directory in directories if directory.name.startswith(_LEASE_PREFIX)
        ]
        for directory in leases:
            with suppress(StoreError):  # another user's lease may be unreadable
                if (lease := read_group(directory)) and lease["expires"] > time.time():
                    protected.update(lease["versions"])
                elif lease:
                    unused.append(directory)
        for directory in set(directories) - set(leases):
            versions = list(filter(_VERSION.fullmatch, directory.list_names()))
            if versions and (manifest := read_group(directory)):
                retained = {manifest["version"], *protected}
                unused += [directory / name for name in versions if name not in retained]
        self.check_owner()
        for directory in unused:
            directory.remove()
