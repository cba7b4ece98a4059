import math

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot

import torchznn as tz


def log(**columns):
    pd.DataFrame(columns).to_csv("log.csv", index=False)
    return "log.csv"


def read(t, u=None, y=None, **options):
    path = log(t=t, u=np.ones(len(t)) if u is None else u, y=t if y is None else y)
    return tz.Recording.read(path, "u", "y", "t", **options)


def test_shapes_names_and_precision():
    data = tz.Recording(torch.zeros(5, 2), [0, 1, 2, 3, 4], 0.5)
    assert (data.y.shape, data.u.shape, data.u.dtype) == ((5, 2), (5, 1), torch.float32)
    assert (data.input_names, data.output_names) == (["u"], ["y[0]", "y[1]"])
    assert data[2:].t.tolist() == [1, 1.5, 2] and data[2:].u[:, 0].tolist() == [2, 3, 4]
    assert data.to(torch.float64).u.dtype == torch.float64
    assert data.to_pandas().loc[1.5].tolist() == [3, 0, 0]
    assert tz.Recording([1, 2], dt=1).u is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [1, 2]}, "dt, the time step"),
        ({"y": [1, 2], "u": [1, 2, 3], "dt": 1}, "y has 2 rows and u has 3"),
        ({"y": [1, math.inf], "dt": 1}, "infinite in row 1"),
        ({"y": torch.zeros(2, 2, 2), "dt": 1}, "list of recordings"),
        ({"y": [1, 2], "dt": 1, "output_names": ["a", "b"]}, "output_names must give 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tz.InputError, match=message):
        tz.Recording(**arguments)


def test_saved_and_plotted_with_its_gaps():
    data = tz.Recording([1, 2, math.nan, 4], [0, 1, 1, 1], 2.0, output_names=["$ spent $^"], notes=["A note."])
    data.save("data.npz")
    again = tz.load("data.npz")
    assert repr(again) == repr(data) and again.notes == ["A note."]
    torch.testing.assert_close(again.y, data.y, equal_nan=True)
    figure = again.plot()
    figure.canvas.draw()
    assert len(figure.axes) == 2
    pyplot.close(figure)


def test_no_stray_device():
    y = torch.ones(4)
    with torch.device("meta"):
        assert tz.Recording(y, [1, 2, 3, 4], 1.0).pieces()[0].t.device.type == "cpu"


@pytest.mark.parametrize("start", [0, 1.7e9])
def test_even_times_leave_the_values_alone(start):
    y = np.random.default_rng(0).normal(size=500).round(6)
    data = read(start + 0.01 * np.arange(500), y=y)
    assert data.dt == 0.01 and not data.notes and data.y[:, 0].tolist() == y.tolist()


def test_rounded_stamps_are_not_mistaken_for_jitter():
    y = np.arange(3000) % 7
    data = read((np.arange(3000) / 610.35).round(3), y=y)
    assert data.y[:, 0].tolist() == y.tolist() and data.dt == pytest.approx(1 / 610.35, rel=3e-4)


def test_jitter_is_resampled_and_reported():
    rng = np.random.default_rng(0)
    t = np.append(0, np.cumsum(rng.uniform(0.09, 0.11, 300)))
    with pytest.warns(UserWarning, match="resampled to dt = 0.1"):
        data = read(t, y=np.sin(t))
    assert data.dt == 0.1 and len(data.pieces()) == 1 and (data.u == 1).all()
    np.testing.assert_allclose(data.y[:, 0], np.sin(0.1 * np.arange(len(data))), atol=2e-3)


def test_a_resampled_input_keeps_its_area():
    t, u = np.array([0, 1.2, 2, 2.9, 4]), np.array([0, 10, 10, 0, 0])
    with pytest.warns(UserWarning):
        assert read(t, u).u[:, 0].tolist() == pytest.approx([0, 8, 9, 0, 0])


def test_time_and_dt_resample_to_dt():
    with pytest.warns(UserWarning, match="resampled to dt = 2"):
        assert read(np.arange(7.0), dt=2).y[:, 0].tolist() == [0, 2, 4, 6]
    assert not read(np.arange(7.0), dt=1).notes
    with pytest.raises(tz.InputError, match="finer than the time column's step of 1000"):
        read(1000 * np.arange(7.0), dt=1)


def test_gaps_and_empty_cells_split_the_record():
    t = np.array([0, 1, 2, 4, 5, 6, 7, 8, 1e9, 1e9 + 1])
    with pytest.warns(UserWarning) as caught:
        data = read(t, y=np.where(t == 6, np.nan, t))
    assert [piece.y[:, 0].tolist() for piece in data.pieces()] == [[0, 1, 2], [4, 5], [7, 8], [1e9, 1e9 + 1]]
    assert len(caught) == 2 and "line 7, in column 'y'" in data.notes[0] and "2 gap(s)" in data.notes[1]


def test_empty_cells_without_a_time_column():
    path = log(u=[1, 1, 1, None, 1, 1], y=[None, 1, 2, 3, 4, None])
    with pytest.warns(UserWarning, match=r"2 row.* left out|1 row.* forecasts"):
        data = tz.Recording.read(path, "u", "y", dt=2)
    assert data.t.tolist() == [2, 4, 6, 8, 10] and data.u[-1] == 1
    assert [piece.y[:, 0].tolist() for piece in data.pieces()] == [[1, 2], [4]]


def test_spreadsheet_day_numbers_are_pointed_out():
    with pytest.warns(UserWarning, match="dt is in days: 2 s"):
        read(45352.5 + np.arange(9) * 2 / 86400)


@pytest.mark.parametrize("rows", [(2, 5), [2, -1], "2:5", slice(2, 5), range(2, 5)])
def test_row_ranges(rows):
    assert read(np.arange(6.0), rows=rows).y[:, 0].tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "y", "time": "back"}, "time runs backwards at line 4, from 5 to 2"),
        ({"outputs": "y", "time": "still"}, "time stands still at line 3"),
        ({"outputs": "y"}, "as dt=, or its time column as time="),
        ({"dt": 1}, "outputs=.*'back', 'still', 'y'"),
        ({"inputs": "y", "outputs": "Y", "dt": 1}, "given twice"),
        ({"outputs": "y", "dt": "back"}, "must name one number"),
        ({"outputs": "y", "dt": -1}, "dt must be a positive number"),
        ({"outputs": "y", "dt": 1, "rows": (0, 9)}, "within the 4 rows"),
        ({"outputs": "y", "dt": 1, "rows": 3}, "a start and a stop"),
        ({"outputs": "none", "dt": 1}, "'none' has 0"),
    ],
)
def test_bad_reading(options, message):
    path = log(back=[0, 5, 2, 3], still=[0, 0, 1, 1], y=[1, 2, 3, 4], none=None)
    with pytest.raises(tz.InputError, match=message):
        tz.Recording.read(path, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "arguments", "dt", "lengths", "first"),
    [
        ("cascaded_tanks/dataBenchmark.csv", ("uEst", "yEst", None, "Ts"), 4, [1024], 5.205),
        ("silverbox/SNLS80mV.csv", ("V1", "V2", None, 0.5), 0.5, [131072], 0.0093978),
        ("emps/DATA_EMPS.mat", ("vir", "qm", "t"), 1e-3, [24841], None),
        ("emps/DATA_EMPS_PULSES.mat", ("vir", "qm", "t"), 1e-3, [24841], None),
        ("tclab/data.txt", (["heater 1", "heater 2"], [3, 4], "time"), 3, [201], 21.09),
        ("tclab/data_no_headers.csv", ([1, 2], [3, 4], 0), 1, [447, 152], 20.8),
        ("tclab/data_step_test.csv", (1, 2, 0), 1, [573], 299.53),
    ],
)
def test_measured_files_open_as_saved(shared_data, name, arguments, dt, lengths, first):
    data = tz.Recording.read(shared_data / name, *arguments)
    assert data.dt == dt and [len(piece) for piece in data.pieces()] == lengths
    assert first is None or data.y[0, 0] == pytest.approx(first)
