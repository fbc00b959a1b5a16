import numpy as np
import pytest

from examples.papers.__main__ import main


def read_table_cells(path):
    lines = [line.strip("| ").split(" | ") for line in path.read_text().splitlines()[5:]]
    return {line[0]: line[1:] for line in lines}


@pytest.mark.filterwarnings("ignore::dasklrr.errors.DasklrrWarning")
def test_every_experiment_runs_in_quick_mode(tmp_path):
    rng, y = np.random.default_rng(0), np.repeat(np.arange(3), 12)
    X = rng.normal(size=(3, 200))[y] + 0.2 * rng.normal(size=(36, 200))
    for name in ("orl", "coil20"):
        np.savez(tmp_path / name, X=X, y=y)
    np.savez(tmp_path / "usps", X=X, y=y + 1)
    out = tmp_path / "out"
    common = ["--quick", "--data", str(tmp_path), "--out", str(out), "--sets"]
    main(["manifolds", "subspaces", "headline", "coil", "faces", *common, "orl", "coil20"])
    main(["constraint", "zhuang", "colinkage", "peng", *common, "usps4"])

    assert len(list(out.glob("*.md"))) == 9
    assert len(list(out.glob("*.png"))) == 7
    assert all(float(row[-1]) > 90 for row in read_table_cells(out / "peng-usps4.md").values())
    assert all(float(row[-1]) < 10 for row in read_table_cells(out / "zhuang-usps4.md").values())
    assert float(read_table_cells(out / "subspaces.md")["LRR"][-1]) > 60


def test_real_data_experiments_require_data_flag(capsys):
    with pytest.raises(SystemExit):
        main(["headline"])
    assert "needs --data" in capsys.readouterr().err
