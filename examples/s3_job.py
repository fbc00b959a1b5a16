"""Label data in object storage on a Dask cluster, and leave every result beside it.

    python examples/s3_job.py s3://bucket/vectors.parquet s3://bucket/labels.csv s3://bucket/run \\
        --scheduler tcp://scheduler:8786

This process and every worker take AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (and, for a server
other than Amazon's, AWS_ENDPOINT_URL) from their own environment. Without --scheduler the job
runs on this machine. If it is interrupted, run the same command again: it resumes.
"""

import argparse
from contextlib import nullcontext

from distributed import Client

from dasklrr import pipeline
from dasklrr.cli.report import write_report
from dasklrr.pipeline.suggest import suggest


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="URL of the feature vectors")
    parser.add_argument("labels", help="URL of the label file")
    parser.add_argument("output_directory", help="URL under which to write")
    parser.add_argument("--scheduler", help="address of a running Dask scheduler")
    args = parser.parse_args()
    output_directory = args.output_directory.rstrip("/")
    store = f"{output_directory}/run.zarr"

    with Client(args.scheduler) if args.scheduler else nullcontext():
        summary = pipeline.label(
            args.data, args.labels, f"{output_directory}/labelled.parquet", store
        )

    # These need only the store, so the cluster can be released first.
    write_report(store, f"{output_directory}/report.html")
    suggest(store, 20, f"{output_directory}/suggestions.csv")
    print(f"labelled {summary['n_rows']:,} rows, of which {summary['n_unreached']:,} are unreached")


if __name__ == "__main__":
    main()
