"""Rerun the experiments of Zhuang et al. (2017) and Peng et al. (2018).

Writes a Markdown table for each, and figures. Without --data only the synthetic ones run.
"""

import argparse
from pathlib import Path

from . import claims, faces, peng, zhuang
from .experiment import Experiment

SYNTHETIC = {"manifolds": zhuang.run_manifolds, "subspaces": peng.run_subspaces}
REAL = {
    "headline": claims.compare_with_papers,
    "constraint": claims.measure_constraint,
    "coil": claims.compare_coil_variants,
    "faces": faces.denoise_faces,
    "zhuang": zhuang.run_images,
    "colinkage": zhuang.compare_affinities,
    "peng": peng.run_images,
}


def main(argv: list[str] | None = None) -> None:
    runners = SYNTHETIC | REAL
    parser = argparse.ArgumentParser("python -m examples.papers", description=__doc__)
    parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(runners)}; default all")
    parser.add_argument("--data", type=Path, help="directory of the data sets' .npz files")
    parser.add_argument("--out", type=Path, default=Path("papers"), help="output directory")
    parser.add_argument("--draws", type=int, default=3, help="draws of labelled rows to average")
    parser.add_argument("--sets", nargs="+", help="leave out the other real data sets")
    parser.add_argument("--quick", action="store_true", help="smoke test on tiny inputs")
    args = parser.parse_args(argv)
    names = args.experiments or list(runners if args.data else SYNTHETIC)
    for name in names:
        if name not in runners:
            parser.error(f"no experiment {name!r}; choose from {', '.join(runners)}")
        if name in REAL and not args.data:
            parser.error(f"{name} needs --data")
    args.out.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(
        args.data, args.out, 1 if args.quick else args.draws, args.quick, args.sets
    )
    for name in names:
        runners[name](experiment)


if __name__ == "__main__":
    main()
