import numpy as np
import pytest


@pytest.mark.parametrize(("name", "fixed", "period"), [("4_1", 5, 1), ("4_2", None, 3), ("4_3", 8, 1)])
def test_examples(run_task, name, fixed, period):
    metrics, folder = run_task("simulate", f"experiment=hopfield_{name}")
    assert (metrics["verdict"], metrics["converged"], metrics["longest_period_at_t0"]) == ("certified", 1, period)
    assert fixed in (None, metrics["fixed_points_at_t0"])
    assert (folder / "basins.png").is_file()


def test_recall_and_capacity(run_task):
    assert run_task("simulate", "experiment=hopfield_recall", "hopfield.size=16")[0]["recalled_exactly"] == 6
    metrics, _ = run_task("simulate", "experiment=hopfield_capacity", "hopfield.neurons=100", "hopfield.trials=1")
    assert 0.1 <= metrics["capacity_hebb"] < metrics["capacity_storkey"]


def test_files(run_task):
    np.savetxt("weights.csv", [[1, 2], [2, 1]], delimiter=",")
    assert run_task("simulate", "experiment=hopfield_weights", "hopfield.path=weights.csv")[0]["verdict"] == "refuted"
    np.savetxt("patterns.txt", np.random.default_rng(0).integers(2, size=(2, 64)), fmt="%d")
    assert run_task("simulate", "experiment=hopfield_patterns", "hopfield.path=patterns.txt")[0]["overlap"] == 1
