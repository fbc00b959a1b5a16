"""The DaskJob, against a real API server with the operator's own definitions. No pod runs."""

import json
import os
import re
import secrets
import socket
from importlib.metadata import PackageNotFoundError, distribution

import pytest
import yaml

from tests.support.servers import HOST, find_free_port, wait_until

DEFINITIONS = "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds/daskjob.yaml"


@pytest.fixture(scope="module")
def run_kubectl(require_programs, run_command, start_server, tmp_path_factory):
    require_programs("etcd", "kube-apiserver", "kubectl", "openssl")
    try:
        definitions = distribution("dask-kubernetes").locate_file(DEFINITIONS)
    except PackageNotFoundError:
        pytest.skip("not installed: dask-kubernetes")
    directory, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    etcd_port, port = find_free_port(), find_free_port()
    etcd, peer = f"http://{HOST}:{etcd_port}", f"http://{HOST}:{find_free_port()}"
    start_server(
        [
            *("etcd", f"--data-dir={directory}/etcd", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        ],
        lambda: socket.create_connection((HOST, etcd_port)).close() is None,
    )
    run_command("openssl", "genrsa", "-out", key := directory / "accounts.key", check=True)
    (directory / "tokens").write_text(f"{token},tester,1,system:masters\n")
    (directory / "empty").touch()

    def run_kubectl(*argv, **options):
        server = [f"--server=https://{HOST}:{port}", f"--token={token}"]
        server.append(f"--certificate-authority={directory}/apiserver.crt")
        files = [f"--kubeconfig={directory}/empty", f"--cache-dir={directory}/cache"]
        return run_command("kubectl", *server, *files, *argv, **options)

    start_server(
        [
            *("kube-apiserver", f"--etcd-servers={etcd}", f"--cert-dir={directory}"),
            *(f"--bind-address={HOST}", f"--advertise-address={HOST}", f"--secure-port={port}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=tests", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
            f"--token-auth-file={directory}/tokens",
        ],
        lambda: (
            socket.create_connection((HOST, port)).close() is None
            and run_kubectl("get", "--raw=/readyz").returncode == 0
        ),
    )
    run_kubectl("create", "-f", definitions, check=True)
    wait_until(lambda: run_kubectl("get", "daskjobs").returncode == 0, "the definitions")
    policy = "pod-security.kubernetes.io/enforce=restricted"
    run_kubectl("label", "namespace", "default", policy, check=True)
    return lambda text: run_kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f-", input=text
    )


@pytest.fixture
def manifest(deploy_directory):
    return (deploy_directory / "kubernetes.yaml").read_text()


def get_component_specs(manifest):
    spec = next(yaml.safe_load_all(manifest))["spec"]
    return {"job": spec["job"], **spec["cluster"]["spec"]}


def test_api_server_accepts_manifest_and_rejects_unknown_field(run_kubectl, manifest):
    result = run_kubectl(manifest)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("created") == 2
    assert "unknown field" in run_kubectl(manifest.replace("envFrom", "envfrom")).stderr


def test_pods_and_service_satisfy_restricted_security_policy(run_kubectl, manifest):
    resources = [
        ("Pod", name, part["spec"]) for name, part in get_component_specs(manifest).items()
    ]
    resources.append(
        ("Service", "scheduler", get_component_specs(manifest)["scheduler"]["service"])
    )
    items = [
        {"apiVersion": "v1", "kind": k, "metadata": {"name": n}, "spec": s} for k, n, s in resources
    ]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    result = run_kubectl(text)
    assert result.returncode == 0, result.stderr
    assert "violates PodSecurity" in run_kubectl(text.replace('["ALL"]', "[]")).stderr


def test_container_commands_parse(manifest, parse_command):
    for part in get_component_specs(manifest).values():
        assert parse_command(part["spec"]["containers"][0]["args"])


def test_documented_secret_holds_only_keys(deploy_directory, run_command):
    manual = (deploy_directory.parent / "docs/deployment.md").read_text()
    command = re.search(r"--from-env-file=<\((.*)\)", manual)[1]
    keys = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}
    variables = dict.fromkeys([*keys, "AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_CA_BUNDLE"], "x")
    output = run_command("sh", "-c", command, env=variables | {"PATH": os.environ["PATH"]}).stdout
    assert set(output.split()) == {f"{key}=x" for key in keys}
