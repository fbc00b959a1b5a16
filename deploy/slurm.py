"""Run a dasklrr command on Slurm workers, under TLS, and release them when it ends.

    python deploy/slurm.py --interface ib0 --jobs 4 --cores 16 --memory 64GB -- \\
        label X.npy --labels labels.csv --out result.parquet

Needs dask-jobqueue. Run it in a directory that the compute nodes see, as they must see the files.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import dask
from dask_jobqueue import SLURMCluster
from distributed import Security

# Every Dask process opens an HTTP port without TLS, dashboard or not: keep it on loopback.
LOOPBACK = "127.0.0.1:0"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--interface", required=True, help="network interface that the nodes share, such as ib0")
    add("--jobs", type=int, default=2, help="Slurm jobs (default: %(default)s)")
    add("--cores", type=int, default=4, help="cores (workers) per job (default: %(default)s)")
    add("--memory", default="16GB", help="memory per job (default: %(default)s)")
    add("--walltime", default="01:00:00", help="time limit of a job (default: %(default)s)")
    add("--queue", help="Slurm partition")
    add("--account", help="Slurm account")
    add("--wait", default="12h", help="timeout without workers (default: %(default)s)")
    add("--logs", default="slurm-logs", help="directory for worker logs (default: %(default)s)")
    add("command", nargs="+", help="after --, the arguments of dasklrr")
    return parser.parse_args()


def run_on_slurm(args: argparse.Namespace) -> int:
    with SLURMCluster(
        cores=args.cores,
        processes=args.cores,
        memory=args.memory,
        walltime=args.walltime,
        queue=args.queue,
        account=args.account,
        interface=args.interface,
        protocol="tls://",
        job_name="dasklrr",
        log_directory=args.logs,
        # Pass certificate paths and credentials by environment, not in the job script.
        job_extra_directives=["--export=ALL"],
        worker_extra_args=["--no-dashboard", "--dashboard-address", LOOPBACK],
        scheduler_options={
            "security": Security(),
            "dashboard": False,
            "dashboard_address": LOOPBACK,
        },
    ) as cluster:
        cluster.scale(jobs=args.jobs)
        command = [sys.executable, "-m", "dasklrr", *args.command]
        return subprocess.call([*command, "--scheduler", cluster.scheduler_address])


def main() -> int:
    args = parse_arguments()
    for name in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the Slurm jobs are cancelled
        signal.signal(name, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix=".dasklrr-tls-", dir=Path.cwd()) as directory:
        script = Path(__file__).with_name("make-certificates.sh")
        result = subprocess.run(["sh", script, directory], capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"error: cannot make certificates: {result.stderr.strip()}")
        os.environ.update(DASK_CONFIG=f"{directory}/dask.yaml", DASK_DASKLRR__PATIENCE=args.wait)
        dask.config.update(dask.config.config, dask.config.collect([directory]))
        return run_on_slurm(args)


if __name__ == "__main__":
    sys.exit(main())
