"""Seeded faults in each stage of `dasklrr label`, on real MinIO and Dask processes.

    python -m benchmarks.faults [--count 70] [--seed 0] [--directory DIR --seconds 200]

Each trial injects one fault into a new job, whose store starts with the earlier stages of a
fault-free baseline run. It passes if the job completes, or fails with a one-line error and
completes when rerun, with at least 99.9% of its labels equal to the baseline's. A frozen process
stays frozen until the job exits. With --directory, the same command resumes after --seconds.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.measure import print_table
from tests.support.faults import FAULT_KINDS, MIN_AGREEMENT, N_WORKERS, FaultExperiment, plan_faults
from tests.support.servers import start_deployment

WORKER_TTL = "10s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=70)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--directory", "--folder", type=Path, help="keep the S3 data and finished trials here"
    )
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no trial after this")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as temporary:
        results_path = (args.directory or Path(temporary)) / f"trials-{args.seed}.json"
        trials = json.loads(results_path.read_text()) if results_path.exists() else []
        os.environ["DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL"] = WORKER_TTL
        with start_deployment(results_path.parent, N_WORKERS, relayed=True) as deployment:
            experiment = FaultExperiment(deployment)
            for fault in plan_faults(args.count, args.seed)[len(trials) :]:
                if time.monotonic() > deadline:
                    break
                trials.append(experiment.run_trial(fault))
                print(len(trials), trials[-1], flush=True)
                results_path.write_text(json.dumps(trials))
    groups = [[trial for trial in trials if trial["kind"] == kind] for kind in FAULT_KINDS]
    print_table([summarize_trials(group) for group in groups if group])
    print(f"{len(trials)} of {args.count} faults")
    if any(trial["agreement"] < MIN_AGREEMENT for trial in trials):
        raise SystemExit("a trial's labels differ from the baseline's")


def summarize_trials(trials: list[dict]) -> dict:
    outcomes = Counter(trial["outcome"] for trial in trials)
    return {
        "fault": trials[0]["kind"],
        "stages": len({trial["stage"] for trial in trials}),
        **{outcome: outcomes[outcome] for outcome in ("continued", "resumed", "repaired")},
        "minimum agreement": f"{min(trial['agreement'] for trial in trials):.2%}",
    }


if __name__ == "__main__":
    main()
