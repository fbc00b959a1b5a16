import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version


def test_dask_requirement_admits_the_installed_release_but_not_the_next():
    """`blocks/p2p.py` subclasses private classes, which any release may change."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (dask,) = (item for item in map(Requirement, project["dependencies"]) if item.name == "dask")
    assert "distributed" in dask.extras  # that extra pins distributed to Dask's version
    for package in ("dask", "distributed"):
        installed = Version(version(package))
        assert installed in dask.specifier
        assert f"{installed.major}.{installed.minor + 1}" not in dask.specifier
        assert f"{installed.major + 1}.1" not in dask.specifier
