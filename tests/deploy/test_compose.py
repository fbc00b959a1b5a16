"""The Compose file and the Dockerfile, as far as they can be checked without an engine."""

import json
import os
import re
import secrets
import tomllib

import pytest


@pytest.fixture
def render_config(require_programs, run_command, deploy_directory):
    require_programs("docker-compose")
    argv = [
        "docker-compose",
        "-f",
        deploy_directory / "compose.yaml",
        "--profile",
        "command",
        "config",
    ]
    return lambda **env: run_command(
        *argv, "--format", "json", env={"PATH": os.environ["PATH"], **env}
    )


def test_compose_requires_user_and_password(render_config):
    for provided, missing in [("USER", "PASSWORD"), ("PASSWORD", "USER")]:
        result = render_config(**{f"DASKLRR_S3_{provided}": secrets.token_hex()})
        assert result.returncode
        assert f"DASKLRR_S3_{missing}" in result.stderr


def test_compose_file_is_valid_and_publishes_only_s3_on_loopback(render_config, parse_command):
    password = secrets.token_hex()
    result = render_config(DASKLRR_S3_USER="someone", DASKLRR_S3_PASSWORD=password, WORKERS="3")
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    ports = [(name, port["host_ip"]) for name, s in services.items() for port in s.get("ports", ())]
    assert ports == [("s3", "127.0.0.1")]
    with_password = {name for name, service in services.items() if password in json.dumps(service)}
    assert with_password == {"s3", "worker", "dasklrr"}
    assert services["worker"]["deploy"]["replicas"] == 3
    port = parse_command(services["scheduler"]["command"])["port"]
    assert parse_command(services["worker"]["command"])["scheduler"] == f"tls://scheduler:{port}"


def test_dockerfile_sources_exist_and_match_dockerignore(deploy_directory):
    lines = [line.split() for line in (deploy_directory / "Dockerfile").read_text().splitlines()]
    copied = {source for line in lines if line[:1] == ["COPY"] for source in line[1:-1]}
    ignore = (deploy_directory / "Dockerfile.dockerignore").read_text().splitlines()
    assert copied == {line[1:] for line in ignore if line.startswith("!")}
    assert all((deploy_directory.parent / source).exists() for source in copied)


def test_image_installs_the_extras_of_every_file_format(deploy_directory):
    extras = re.search(r'"/source\[(.*)\]"', (deploy_directory / "Dockerfile").read_text())[
        1
    ].split(",")
    project = tomllib.loads((deploy_directory.parent / "pyproject.toml").read_text())["project"]
    assert {"anndata", "excel", "hdf5"} <= set(extras) <= set(project["optional-dependencies"])
