import json
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

import torchznn as tz
from torchznn.clifford.synchronization import build_pair

NETWORK = """
algebra: [0, 1]
C: [1, 1.5]
A: [[[1, 2], [0, -1]], [[5e-1, 0], [1, 1]]]
G: [[[1, 0], [0, 0]], [[0, 0], [0, 1]]]
kernel: 2
delay: 0.3 * sin(t)^2
max_delay: 0.3
timescale: 0.05
K1: 7
"""


@pytest.mark.parametrize(
    ("name", "scale", "control"),
    [("contracting", "real", True), ("contracting", "hybrid", False), ("chaotic", "discrete", True)],
)
def test_examples(run_task, name, scale, control):
    overrides = f"experiment=clifford_{name}", f"timescale={scale}", f"control={control}", "duration=2", "rtol=1e-5"
    metrics, folder = run_task("simulate", *overrides)
    assert metrics["initial_error"] == pytest.approx(4.03, abs=0.005)
    assert (metrics["verdict"] == "certified") == (metrics["final_error"] < 0.5) == control
    assert tz.load(folder / "certificate.npz").check() == control
    assert tz.load(folder / "solution.npz").residual[-1] == metrics["final_error"]
    assert {path.name for path in folder.glob("*.png")} == {"error_components.png", "error_norm.png"}


def test_a_users_file_with_designed_gains(run_task):
    Path("mine.yaml").write_text(NETWORK)
    overrides = "experiment=clifford_file", "network.path=mine.yaml", "rate=0.3", "+network.timescale=0.1"
    metrics, folder = run_task("simulate", *overrides)
    assert metrics["rate"] >= 0.3 and max(json.loads(metrics["k1"])) < 7
    assert len(tz.load(folder / "solution.npz").t) == 101


def test_a_missing_bound_is_named_before_the_simulation(run_task, monkeypatch):
    monkeypatch.delattr("torchznn.experiments.tasks.clifford.solve")
    Path("mine.yaml").write_text(NETWORK + "activation: sigmoid")
    with pytest.raises(tz.InputError, match="lipschitz="):
        run_task("simulate", "experiment=clifford_file", "network.path=mine.yaml")


def test_real_neurons_take_a_flat_list_of_inputs():
    pair = build_pair({"algebra": [0, 0], "C": 1, "E": ["sin(t)", "0.5"]})
    assert pair.network.E(0.0).tolist() == [0, 0.5]


@pytest.mark.parametrize("dim", [1, 2])
def test_all_formats_give_the_same_network(dim):
    A = np.arange(4.0 * dim).reshape(2, 2, dim).squeeze()
    settings = {"algebra": [0, dim - 1], "C": [[1, 0], [0, 2]], "A": A.tolist(), "k1": [3, 4], "delay": 0.2}
    settings |= {"activation": "sin(x)", "lipschitz": 1, "kernel": "exp(-s)", "timescale": 0.1, "x0": A[0].tolist()}
    Path("a.json").write_text(json.dumps(settings))
    np.savez("a.npz", **settings)
    savemat("a.mat", settings)
    for path in ("a.json", "a.npz", "a.mat"):
        pair, (x0, y0) = tz.Synchronization.read(path), tz.clifford.read_starts(path)
        assert pair.network.A.flatten().tolist() == A.flatten().tolist() and pair.network.C.tolist() == [1, 2]
        assert pair.k1.tolist() == [3, 4] and pair.network.timescale.step == 0.1 and x0.shape == A[0].shape and not y0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kernel:", "kernal:", "Did you mean kernel"),
        ("algebra: [0, 1]", "algebra: [0, 2]", "4 coefficient"),
        ("algebra: [0, 1]", "", "needs algebra"),
        ("[1, 1.5]", "[1, 1,5]", "3 neuron"),
        ("K1: 7", "K1: t", "k1 must be constant"),
        ("[5e-1, 0]", "[5e-1]", "different lengths"),
        ("0.05", "weekly", "timescale must be"),
        ("0.05", "[0, 10]", "one interval or two points"),
        ("kernel: 2", "kernel_support: 2", "without a kernel"),
        ("K1: 7", "K1: 7\nk1: 8", "k1 twice"),
    ],
)
def test_bad_files(old, new, message):
    Path("bad.yaml").write_text(NETWORK.replace(old, new))
    with pytest.raises(tz.InputError, match=message):
        tz.Synchronization.read("bad.yaml")


def test_every_feature_from_every_format(run_task):
    settings = {"algebra": [0, 0], "C": [[1, 0], [0, 2]], "A": [[2, -0.1], [-5, 3]], "B": [[-1.5, 0], [0, -2.5]]}
    settings |= {"A_outside": [[1, 0], [-4, 2]], "threshold": [0.5, 1], "switch_by": "source", "x0": [0.4, 0.6]}
    settings |= {"delay": [[1, 0.5], [0.2, 0.7]], "leakage_delay": [0, 0.1], "delayed_activation": "sin(x)"}
    settings |= {"impulse_times": 0.5, "impulse_period": 0.5, "impulse_gain": [0.1, -0.2], "impulse_shift": 0.3}
    settings |= {"impulse_function": "0.1 * x^2"}
    arguments = {name: settings[name] for name in ("C", "B", "delay", "leakage_delay", "delayed_activation")}
    A = tz.clifford.Memristive(settings["A"], settings["A_outside"], [0.5, 1], by="source")
    impulses = tz.clifford.Impulses(0.5, [0.1, -0.2], 0.3, lambda t, x: 0.1 * x**2, period=0.5)
    expected = tz.solve(tz.CliffordHopfield(tz.Clifford(0, 0), A=A, impulses=impulses, **arguments), [0.4, 0.6], [0, 1])
    Path("a.json").write_text(json.dumps(settings))
    np.savez("a.npz", **settings)
    savemat("a.mat", settings)
    for path in ("a.json", "a.npz", "a.mat"):
        sol = tz.solve(tz.CliffordHopfield.read(path), tz.clifford.read_starts(path)[0], [0, 1])
        assert sol.y.numpy() == pytest.approx(expected.y.numpy(), abs=1e-12)
    metrics, folder = run_task("simulate", "experiment=clifford_file", "network.path=a.mat", "duration=1")
    assert metrics["verdict"] == "unknown" and "memristive" in metrics["reason"]
    drive = tz.load(folder / "solution.npz").states["drive"]
    assert drive[-1, :, 0].numpy() == pytest.approx(expected.y[-1].numpy(), abs=1e-6)


def test_formulas_in_a_file():
    Path("a.yaml").write_text(
        "algebra: [0, 0]\nC: [[1 + sin(t), 0], [0, 1]]\nA: [[tanh(xj), cos(xj)], [xi, t]]\nx0: [cos(t), 1]\n"
        "impulses: {times: [0.5], gain: -0.5}"
    )

    def A(t, x):
        return [[x[0].tanh(), x[1].cos()], [x[1], t]]

    net = tz.CliffordHopfield(tz.Clifford(0, 0), ["1 + sin(t)", 1], A, impulses=tz.clifford.Impulses(0.5, -0.5))
    sol = tz.solve(tz.CliffordHopfield.read("a.yaml"), tz.clifford.read_starts("a.yaml")[0], [0, 1])
    assert sol.y.numpy() == pytest.approx(tz.solve(net, [1.0, 1.0], [0, 1]).y.numpy(), abs=1e-8)
