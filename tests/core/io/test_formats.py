import bz2
import datetime
import gzip
import lzma
import struct
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import io

import torchznn as tz
from torchznn.core.io import files
from torchznn.core.io.files import read_arrays
from torchznn.core.io.table import read_matrix
from torchznn.core.io.text import read_text

FRAME = pd.DataFrame({"time": [0, 0.5, 1], "pump": [1, 2, 3], "level": [20.5, 20.6, 20.7]})


def read(source, time="time", **options):
    return tz.Recording.read(source, "pump", "level", time, **options)


def save_v73(name, arrays):
    """As MATLAB does: a header, then HDF5 with the axes reversed and each array's class."""
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, value in arrays.items():
            file[key] = np.atleast_2d(np.asarray(value, float)).T
            file[key].attrs["MATLAB_class"] = np.bytes_("double")
    with open(name, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save(frame, name):
    arrays = {key: column.to_numpy() for key, column in frame.items()}
    if name.endswith(".xlsx"):
        frame.to_excel(name)
    elif name.endswith(".parquet"):
        frame.set_index("time").to_parquet(name)
    elif name.endswith(".mat"):
        save_v73(name, arrays) if "73" in name else io.savemat(name, arrays, do_compression=True)
    else:
        frame.to_csv(name, encoding="utf-16" if "16" in name else None)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "7.mat", "73.mat", "16.csv", "a.gz", "a.bz2", "a.xz", "a.zip"])
@settings(derandomize=True, deadline=None, max_examples=5)
@given(st.integers(2, 40), st.integers(-20, 20))
def test_every_format_gives_the_same_recording(name, length, exponent):
    values = np.random.default_rng(length).normal(size=(2, length)) * 10.0**exponent
    frame = pd.DataFrame({"time": np.arange(length) / 4, "pump": values[0], "level": values[1]})
    save(frame, name)
    for data in (read(name), read(frame)):
        assert data.dt == 0.25 and not data.notes
        # Workbooks are written with 16 digits.
        np.testing.assert_allclose(data.to_pandas().T, values, rtol=1e-15 * name.endswith("xlsx"))


@pytest.mark.parametrize(
    ("frame", "time"),
    [
        (FRAME.set_index("time"), "time"),
        (FRAME.set_index("time", drop=False), "time"),
        (FRAME.set_index(pd.date_range("2024-03-31 01:59:59.5", periods=3, freq="500ms", tz="CET")), "index"),
        (FRAME.assign(time=pd.to_timedelta(FRAME.time, unit="s")), "time"),
        (FRAME.convert_dtypes(), "time"),
        (FRAME.convert_dtypes(dtype_backend="pyarrow"), "time"),
        (FRAME.astype(str).astype({"pump": "category"}), "time"),
        (pd.concat({"rig": FRAME}, axis=1), "rig.time"),
    ],
)
def test_data_frames(frame, time):
    data = read(frame, time)
    assert data.dt == 0.5 and data.to_pandas().to_numpy().tolist() == FRAME[["pump", "level"]].to_numpy().tolist()


def test_what_a_data_frame_cannot_mean():
    with pytest.warns(UserWarning, match="the DataFrame: 1 row"):
        assert read(FRAME.assign(pump=pd.array([1, None, 3]))).y[1].isnan()
    with pytest.raises(tz.InputError, match="name or its number"):
        tz.Recording.read(FRAME.set_axis([1, 2, 3], axis=1), outputs=1, dt=1)
    with pytest.raises(tz.InputError, match="fits columns"):
        read(FRAME.set_axis(["pump", "level", "level"], axis=1))
    with pytest.raises(tz.InputError, match="sep= does not apply"):
        read(FRAME, sep=",")
    with pytest.raises(tz.InputError, match="got a ndarray"):
        read(FRAME.to_numpy())


def test_a_workbook_with_titles_stamps_and_sheets():
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Notes on the rig"])
    sheet = book.create_sheet("run 2")
    start = datetime.datetime(2024, 3, 1, 23, 59, 59)
    for row in [["Oven"], [], ["when", "day", "clock", "elapsed", "pump", "level\n(m)"]]:
        sheet.append(row)
    for k in range(4):
        when = start + datetime.timedelta(seconds=k / 2)
        sheet.append([when, when.date(), when.time(), when - start, k, "n/a" if k == 3 else 20 + k / 10])
    book.save("log.xlsx")
    for time in ["when", "clock", "elapsed", ["day", "clock"]]:
        with pytest.warns(UserWarning, match="the first is row 7"):
            data = read("log.xlsx", time, sheet="run 2")
        assert data.dt == 0.5 and data.pieces()[0].y[:, 0].tolist() == [20, 20.1, 20.2]
    assert len(read("log.xlsx", "when", sheet=1, header=2, rows=(0, 3))) == 3
    with pytest.raises(tz.InputError, match="sheet= picks one of 'Sheet', 'run 2'"):
        read("log.xlsx")
    with pytest.raises(tz.InputError, match="no sheet 'run 3'"):
        read("log.xlsx", sheet="run 3")


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_the_limit_holds_for_what_text_unpacks_to(suffix, library):
    file = Path(f"log.csv.{suffix}")
    file.write_bytes(library.compress(b"1,2\n" * 2**10))
    assert len(read_text(file, limit=2**12)) == 2**12
    with pytest.raises(tz.InputError, match="unpacks to more than the limit"):
        read_text(file, limit=2**12 - 1)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(tz.InputError, match=f"cannot be read as a .{suffix} file"):
        read_text(file)


def test_an_archive_holds_one_table():
    with zipfile.ZipFile("log.zip", "w") as archive:
        archive.writestr("__MACOSX/._log.csv", "\0")
        archive.writestr("log.csv", FRAME.to_csv())
    assert len(read("log.zip")) == 3
    with zipfile.ZipFile("log.zip", "a") as archive:
        archive.writestr("more.csv", "1")
    with pytest.raises(tz.InputError, match="it holds log.csv, more.csv"):
        read("log.zip")


def element(kind, data):
    return struct.pack("<II", kind, len(data)) + data + b"\0" * (-len(data) % 8)


@pytest.mark.filterwarnings("error")
def test_a_mat_file_with_objects():
    io.savemat("log.mat", {"id": np.uint32([[1]])})
    handle = Path("log.mat").read_bytes()[128:]
    save(FRAME, "log.mat")
    with open("log.mat", "ab") as file:
        for name, kind in [(b"started", b"datetime"), (b"results", b"table")]:
            flags = element(6, struct.pack("<II", 17, 0))
            file.write(element(14, flags + element(1, name) + element(1, b"MCOS") + element(1, kind) + handle))
    assert read("log.mat").y[:, 0].tolist() == [20.5, 20.6, 20.7]
    with pytest.raises(tz.InputError, match="objects are not read"):
        read("log.mat", "started")


def test_v73_keeps_axes_and_fields_and_passes_over_objects():
    A = np.arange(10.0).reshape(1, 2, 5)
    save_v73("a.mat", {"A": A, "log/y": [1, 2], "when": [3707764736, 2], "#refs#/a": [1]})
    with h5py.File("a.mat", "r+") as file:
        file["when"].attrs["MATLAB_class"] = np.bytes_("datetime")
        W = file.create_group("W")
        W.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=2)
        W["data"], W["ir"], W["jc"] = [5.0], [1], [0, 1, 1]
    found = {name: x.tolist() for name, x in read_arrays("a.mat").items()}
    assert found == {"A": A.tolist(), "log.y": [[1, 2]], "W": [[0, 0], [5, 0]]}


def test_matlabs_own_v73_file_equals_its_v7_file():
    folder = Path(io.__file__).parent / "matlab/tests/data"
    if not folder.exists():
        pytest.skip("SciPy was installed without its test data")
    new, old = (read_matrix(folder / f"{name}_7.4_GLNX86.mat") for name in ("testhdf5", "testdouble"))
    assert new.shape == (1, 9) and new.tolist() == old.tolist()


@pytest.mark.parametrize("version", [7, 7.3])
def test_the_limit_holds_inside_a_struct(version, monkeypatch):
    zeros = np.zeros(2**16)
    save_v73("a.mat", {"log/y": zeros}) if version > 7 else io.savemat(
        "a.mat", {"log": {"y": zeros}}, do_compression=True
    )
    monkeypatch.setattr(files.require_size, "__defaults__", (2**18,))
    with pytest.raises(tz.InputError, match="the limit is"):
        read_arrays("a.mat")


@pytest.mark.parametrize("size", [2, 3])
def test_a_matrix_under_pandas_header(size):
    W = np.arange(size * size).reshape(size, size)
    pd.DataFrame(W).to_csv("with.csv", index=False)
    pd.DataFrame(W).to_csv("without.csv", index=False, header=False)
    with pytest.warns(UserWarning, match="taken for a header"):
        assert read_matrix("with.csv").tolist() == W.tolist()
    assert read_matrix("without.csv").tolist() == W.tolist()


def test_a_labelled_matrix_is_read_by_its_labels():
    W = pd.DataFrame(np.arange(9.0).reshape(3, 3), list("abc"), list("abc"))
    W[list("cab")].to_csv("shuffled.csv")
    W.assign(remarks=["checked", None, "new"]).to_csv("remarks.csv")
    with pd.ExcelWriter("book.xlsx") as book:
        (-W).to_excel(book, sheet_name="old")
        W.to_excel(book, sheet_name="new")
    for found in (read_matrix("shuffled.csv"), read_matrix("remarks.csv"), read_matrix("book.xlsx", "new")):
        assert found.tolist() == W.to_numpy().tolist()
    Path("slip.csv").write_text("1,0,0,1,l\n")
    with pytest.raises(tz.InputError, match="holds 'l'"):
        read_matrix("slip.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_matlabs_rows_are_no_formulas(encoding):
    Path("net.yaml").write_text("weights: [[0, 1], [1, 0]]\nthresholds: [0.5 -1]\n", encoding)
    Path("problem.yaml").write_text("A: [[2]]\nB: [[0.5 -1]]\n", encoding)
    for reader, file in [(tz.DiscreteHopfield, "net.yaml"), (tz.MatrixEquation, "problem.yaml")]:
        with pytest.raises(tz.InputError, match="line 2.*one entry or several"):
            reader.read(file)


def test_a_matrix_that_ends_in_the_middle_of_a_number():
    W = np.random.default_rng(0).normal(size=(12, 12))
    np.savetxt("W.txt", W)
    text = Path("W.txt").read_text()
    Path("W.txt").write_text(text[:-1])
    assert read_matrix("W.txt").tolist() == W.tolist()
    Path("W.txt").write_text(text[:-5])
    with pytest.warns(UserWarning, match="looks cut short"):
        read_matrix("W.txt")
