import csv

import pandas as pd

from torchznn.core.io.csv_writer import write_csv


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    texts = ["=2+2", "+A1", "-x", "@SUM(1)", " =1", "\t1", "-1e-3", "a\r=b", 'say "=",']
    table = pd.DataFrame({"=2+2": texts, "-y": -0.1 - pd.RangeIndex(len(texts))}).rename_axis("@row")
    write_csv(tmp_path / "table.csv", table)
    with open(tmp_path / "table.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'@row", "'=2+2", "'-y"]
    assert [row[1] for row in rows] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert [float(row[2]) for row in rows] == table["-y"].tolist()


def test_the_names_of_a_logs_columns_stay_text_in_each_file(run_task):
    pd.DataFrame({"@u": [k % 7 / 7 for k in range(60)], "=2+2": [(k - 1) % 7 / 14 for k in range(60)]}).to_csv(
        "log.csv"
    )
    log = "data.path=log.csv", "data.dt=1"
    _, fitted = run_task("train", "data=file", *log, "data.inputs=['@u']", "data.outputs=['=2+2']", "fit.epochs=2")
    checkpoint = f"checkpoint={fitted / 'model.pt'}"
    _, predicted = run_task("train", "experiment=predict", checkpoint, *log)
    _, controlled = run_task("train", "experiment=control", checkpoint, "reference=[0.2]", "hold=3")
    assert "'=2+2" in pd.read_csv(predicted / "prediction.csv")
    for file in (predicted / "prediction.csv", controlled / "control.csv"):
        assert not [name for name in pd.read_csv(file) if name.startswith(("=", "@"))]
