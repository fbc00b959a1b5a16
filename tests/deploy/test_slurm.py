"""The Slurm launcher, on a real Slurm of one node that listens on loopback."""

import getpass
import ipaddress
import os
import secrets
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.servers import HOST, find_free_port, wait_until

CONFIG = """
ClusterName=tests
SlurmctldHost={node}({host})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={node} NodeAddr={host} CPUs=2 RealMemory=4096
PartitionName=main Nodes={node} Default=YES
"""


@pytest.fixture(scope="module")
def slurm(require_programs, run_command, start_server, tmp_path_factory):
    """Return the environment of this Slurm's clients."""
    require_programs("munged", "slurmctld", "slurmd", "sbatch", "openssl")
    pytest.importorskip("dask_jobqueue")
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip("Slurm listens at the host name's address, which here is not loopback")
    directory, node = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    ports, config = [find_free_port(), find_free_port()], directory / "slurm.conf"
    config.write_text(
        CONFIG.format(
            node=node, host=HOST, ports=ports, user=getpass.getuser(), directory=directory
        )
    )
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(secrets.token_bytes(128))
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed", "log")]
    munge = directory / "munge.socket"
    start_server(["munged", "--foreground", "--force", f"--socket={munge}", *files], munge.exists)
    env = os.environ | {"SLURM_CONF": str(config)}
    start_server(
        ["slurmctld", "-D", "-f", config],
        lambda: "UP" in run_command("scontrol", "ping", env=env).stdout,
    )
    start_server(
        ["slurmd", "-D", "-f", config],
        lambda: run_command("sinfo", "-ho%T", env=env).stdout == "idle\n",
    )
    yield env
    run_command("scancel", "--name=dasklrr", env=env)
    wait_until(lambda: not run_command("squeue", "-h", env=env).stdout, "the jobs to end")


@pytest.fixture
def launcher(slurm, deploy_directory, small_job, tmp_path):
    options = ["--interface=lo", "--jobs=2", "--cores=1", "--memory=1GB", "--wait=60s"]
    argv = [sys.executable, deploy_directory / "slurm.py", *options, "--", *small_job.argv]
    with psutil.Popen(argv, env=slurm, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        yield process
        if process.poll() is None:
            process.terminate()


def test_job_runs_under_tls_and_removes_jobs_and_certificates(
    launcher, slurm, run_command, small_job, tmp_path
):
    errors = launcher.communicate(timeout=150)[1]
    assert launcher.returncode == 0, errors
    assert small_job.compute_accuracy() == 100
    logs = [path.read_text() for path in (tmp_path / "slurm-logs").glob("*.err")]
    assert len(logs) == 2
    assert any(f"Registered to: tls://{HOST}" in " ".join(log.split()) for log in logs)
    assert not any("tcp://" in log for log in logs)
    assert not run_command("squeue", "-h", "--states=PENDING,RUNNING", env=slurm).stdout
    assert not list(tmp_path.glob(".dasklrr-tls-*"))


def test_sigterm_cancels_slurm_jobs(launcher, slurm, run_command, tmp_path):
    def count_jobs():
        return run_command("squeue", "-h", "--states=PENDING,RUNNING", env=slurm).stdout.count("\n")

    wait_until(lambda: count_jobs() == 2, "the jobs to be submitted")
    listening = [c for c in launcher.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} == {HOST}
    launcher.terminate()
    assert launcher.wait(60) == 143
    assert count_jobs() == 0
    assert not list(tmp_path.glob(".dasklrr-tls-*"))
