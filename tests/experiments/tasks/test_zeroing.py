"""The zeroing task, its studies, and users' problem files."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import savemat
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchznn as tz
from torchznn.experiments.cli import CONFIGS

SHORT = ["time.stop=1", "time.points=5", "solver.rtol=1e-6"]
OWN = {"pseudoinverse": ["nnn", "imrnn", "gnn"], "glme1": ["tznn", "gznn", "nznnv1", "nznnv2", "nznnv3", "dznn"]}
PAIRS = [
    (path.stem, model)
    for path in sorted((CONFIGS / "problem").glob("*.yaml"))
    for model in OWN.get(path.stem, ["znn"])
    if path.stem != "file"
]


def test_the_default_run_fills_its_folder(run_task):
    metrics, folder = run_task("simulate")
    assert json.loads((folder / "metrics.json").read_text())["settling_time"] == pytest.approx(1.15)
    assert tz.load(folder / "solution.npz").residual[-1] == metrics["residual"] < 1e-10
    tags = EventAccumulator(str(folder)).Reload().Tags()
    assert {"error/residual", "error/distance"} <= set(tags["scalars"])
    assert tags["images"] == ["figures/solution"]


@pytest.mark.parametrize(("problem", "model"), PAIRS)
def test_every_problem_and_model(run_task, problem, model):
    metrics, _ = run_task("simulate", f"problem={problem}", f"model={model}", "model.gain=40", *SHORT)
    assert metrics["distance"] < (0.05 if problem == "pseudoinverse" else 1e-4)


def test_laws_batches_starts_and_float32(run_task):
    options = ["activation=sign_bi_power", "model.gain=[20,40]", "start=second", "dtype=float32", "model=nznnv1"]
    metrics, folder = run_task("simulate", *options, *SHORT)
    y = tz.load(folder / "solution.npz").y
    assert metrics["distance"] < 1e-4 and y.dtype == torch.float32
    assert y[0].tolist() == [[[1, 2]] * 4] * 2
    assert 1e-5 < run_task("simulate", "noise=random", "model=tznn", "model.gain=40", *SHORT)[0]["distance"] < 0.1


def test_the_comparison_of_the_six(run_task):
    figures = ["~figures.rank_deficient", "figures.full_rank.examples=[glme1]"]
    second = "figures.rank_deficient_second_start.examples=[glme4]"
    metrics, folder = run_task("simulate", "experiment=glme_comparison", "gain=40", second, *figures, *SHORT)
    assert metrics["worst_distance"] < 1e-4
    assert len(list(folder.glob("*.npz"))) == 11 and len(list(folder.glob("*.png"))) == 2


def test_imrnn_leads_only_at_equal_gain(run_task):
    metrics, _ = run_task("simulate", "experiment=imrnn_comparison")
    assert metrics["imrnn_2_3_rate"] > metrics["nnn_rate"] > metrics["znn_rate"] > metrics["gnn_rate"]
    assert metrics["imrnn_2_3_rate_levelled"] < metrics["nnn_rate_levelled"] < metrics["znn_rate_levelled"]


def test_the_activations(run_task):
    metrics, _ = run_task("simulate", "experiment=activations")
    assert metrics["predefined_time_settling_time"] <= 1 / 5 < metrics["sign_bi_power_settling_time"]
    assert metrics["power_sigmoid_settling_time"] < metrics["linear_settling_time"]


def test_noise_rejection(run_task):
    metrics, _ = run_task("simulate", "experiment=noise_rejection", "~disturbances.random", "solver.rtol=1e-6")
    assert metrics["constant_plain"] == pytest.approx(2 / 10) and metrics["ramp_integral"] == pytest.approx(2 / 40)
    assert max(metrics["constant_integral"], metrics["ramp_double_integral"]) < 1e-6


def test_a_law_and_the_baselines(run_task):
    options = ["problem=inverse", "model=znn", "model.noise='sin(2*t)'", "law=harmonic", "model.gain=8"]
    assert run_task("simulate", *options)[0]["residual"] < 1e-5
    assert run_task("simulate", "problem=inverse", "model=getz_marsden", "time.stop=2")[0]["residual"] < 1e-6
    assert run_task("simulate", "problem=quadratic", "model=pdnn", *SHORT)[0]["distance"] < 0.05


def test_the_comparison_command(run_task):
    ours = "{name:=ours,model:znn,gain:20,law:{option:activated_integral,integral_gain:30},activation:power_sigmoid}"
    models = f"models=[gnn,{{model:znn,dt:0.01,formula:euler}},{ours.replace('=ours', repr('=ours'))}]"
    metrics, folder = run_task("simulate", "experiment=compare", models, "noises=[null,1]", "starts=3", "time.stop=2")
    table = tz.load(folder / "study.npz").to_pandas()
    assert table.loc["ZNN, euler", "steady_error"]["1"] == pytest.approx(2 / 10, rel=0.01)
    assert metrics["best_model"] == "=ours" and metrics["least_steady_error"] < 1e-7
    assert "'=ours" in (folder / "study.csv").read_text()
    assert {"study.tex", "study.pdf", "study.mat", "study.png"} <= {path.name for path in folder.iterdir()}


T = np.linspace(2, 3, 41)
A = np.stack([[3 + np.cos(T), np.sin(T)], [0 * T, 2 + 0 * T]]).transpose(2, 0, 1)
B = np.stack([T, 0.001 + 0 * T], 1)
EXPECTED = np.linalg.solve(A[-1], B[-1])


@pytest.mark.parametrize(
    "text",
    [
        'A: [["3 + cos(t)", "sin(t)"], [0, 2]]\nB: [[t], [1e-3]]',
        "\ufeff# mine\r\na:\r\n  - [3+cos(t), sin(t)]\r\n  - [0.0, +2]\r\nb: [t, 10^-3]\r\nC:\r\n",
        '{"A": [["3 + cos(t)", "sin(t)"], [0, 2]], "B": [["t"], [0.001]], "C": [[1]], "breakpoints": [2.5]}',
    ],
)
def test_formulas_from_yaml(run_task, text):
    Path("mine.yaml").write_bytes(text.encode())
    _, folder = run_task("simulate", "problem=file", "problem.path=mine.yaml", "time.stop=3")
    assert np.allclose(tz.load(folder / "solution.npz").y[-1].flatten(), EXPECTED, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("mine.npz", {"t": T, "A": A, "B": B[..., None], "C": np.eye(1)}),
        ("mine.npz", {"T": T, "a": A, "b": B}),
        ("mine.mat", {"t": T, "A": A.transpose(1, 2, 0), "B": B.T[:, None], "note": "MATLAB stacks pages last"}),
        ("mine.mat", {"t": T[:, None], "A": A, "B": B.T}),
    ],
)
def test_samples_from_arrays(run_task, name, arrays):
    np.savez(name, **arrays) if name.endswith("npz") else savemat(name, arrays)
    _, folder = run_task("simulate", "problem=file", f"problem.path={name}", "model.gain=40")
    sol = tz.load(folder / "solution.npz")
    assert (sol.t[0], sol.t[-1]) == (2, 3)
    assert np.allclose(sol.y[-1].flatten(), EXPECTED, atol=1e-10)


def test_scalar_samples():
    savemat("scalar.mat", {"t": T, "A": T, "B": T**2})
    assert tz.MatrixEquation.read("scalar.mat").solution(2.5).item() == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "A: [[1]]", "has no B"),
        ("a.yaml", "A: [[1]]\nB: [[1]]\nD: [[1]]", "unknown entry 'D'"),
        ("a.yaml", "A: [[1]]\nB: [[sin(x)]]", "'x' is unknown"),
        ("a.yaml", "A: [[1]]\nB: [[max(t, 1)]]", "quotes"),
        ("a.yaml", "A: [1 2; 3 4]\nB: [1; 2]", "list of rows"),
        ("a.yaml", "A: [[1 -2], [3 -4]]\nB: [[1], [2]]", "line 1.*one entry or several"),
        ("a.yaml", "A: [[1]]\nB: [[1,5, 2]]", "line 2.*decimal commas"),
        ("a.csv", "1,2", "must be a .yaml"),
        ("a.mat", "not MATLAB", "cannot be read as a MATLAB file"),
        ("a.npz", {"t": T[:-1], "A": A, "B": B}, "t has 40 times"),
        ("a.npz", {"t": T, "A": A * np.nan, "B": B}, "A must be finite"),
        ("a.npz", {"t": T, "A": np.array([{}]), "B": B}, "plain arrays"),
        ("a.mat", {"t": T[:2], "A": A[:2], "B": B[:2]}, "first or last"),
    ],
)
def test_bad_files(name, content, message):
    if isinstance(content, str):
        Path(name).write_text(content)
    else:
        np.savez(name, **content) if name.endswith("npz") else savemat(name, content)
    with pytest.raises(tz.InputError, match=message):
        tz.MatrixEquation.read(name)
