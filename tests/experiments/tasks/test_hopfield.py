from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

import torchznn as tz
from torchznn.hopfield.reading import read_network, read_patterns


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


def test_a_network_in_yaml(run_task):
    Path("net.yaml").write_text("weights:\n  - [t + 1, 2*t + 2]\n  - [2*t + 2, t + 1]\nthresholds: [0, 1e-3]\n")
    command = "simulate", "experiment=hopfield_weights", "hopfield.path=net.yaml"
    assert run_task(*command)[0]["verdict"] == "refuted"
    assert run_task(*command, "hopfield.thresholds='9*t + 9'")[0]["verdict"] == "certified"


@pytest.mark.parametrize("theta", [5.0, [5.0, 5.0]])
def test_thresholds_beside_the_weights_are_read(theta):
    savemat("net.mat", {"W": [[1.0, 2.0], [2.0, 1.0]], "theta": theta})
    assert tz.DiscreteHopfield(**read_network("net.mat")).attractors().fixed_points.tolist() == [[-1, -1]]


def test_a_float32_file_keeps_its_ties():
    whole = np.array([[3, -1, -2], [-3, 1, 2], [1, 2, -3]])
    np.save("net.npy", (whole / 10).astype(np.float32))
    assert tz.DiscreteHopfield(**read_network("net.npy"))(0, [1, 1, 1]).tolist() == [1, 1, 1]


def test_the_layout_of_patterns_is_not_guessed():
    pictures = np.random.default_rng(0).choice([-1, 1], (3, 8, 6))
    np.savetxt("columns.txt", pictures.reshape(3, -1).T)
    savemat("stack.mat", {"pictures": np.moveaxis(pictures, 0, -1)})
    for file in ("columns.txt", "stack.mat"):
        with pytest.raises(tz.InputError, match="layout=columns"):
            read_patterns(file, None, None)
        np.testing.assert_array_equal(read_patterns(file, None, "columns").flatten(1), pictures.reshape(3, -1))


def test_a_missing_path_is_named(invoke):
    status, output = invoke("simulate", "experiment=hopfield_patterns")
    assert status and "hopfield.path" in output
