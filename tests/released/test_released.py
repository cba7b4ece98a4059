"""What users stored with a released commit opens whole. Each folder holds one file of each kind from one commit."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import torchznn as tz

HERE = Path(__file__).parent
RESULTS = sorted(HERE.glob("*/*.npz"))
MODELS = sorted([*HERE.glob("*/*.pt"), *HERE.glob("*/*.ckpt")])
START_ROWS = 20


def label(file):
    return f"{file.parent.name}/{file.name}"


def assert_holds(found, stored, arrays):
    """Compare a loaded value with its entry in the file's header, which is read here without the package."""
    match stored:
        case {"array": name}:
            assert found.numpy().dtype == arrays[name].dtype
            np.testing.assert_array_equal(found.numpy(), arrays[name])
        case {"result": kind, "items": items}:
            assert found.kind == kind
            for name, item in items:
                assert_holds(getattr(found, name), item, arrays)
        case {"dict": items}:
            assert list(found) == [name for name, _ in items]
            for name, item in items:
                assert_holds(found[name], item, arrays)
        case {"list": items} | {"tuple": items}:
            for part, item in zip(found, items, strict=True):
                assert_holds(part, item, arrays)
        case _:
            np.testing.assert_equal(found, stored)


def test_every_kind_of_file_is_here():
    assert (len(RESULTS), len(MODELS)) == (13, 7)


@pytest.mark.parametrize("file", RESULTS, ids=label)
def test_a_result_opens_whole(file):
    with np.load(file) as arrays:
        header = json.loads(str(arrays["__torchznn__"]))
        result = tz.load(file)
        assert_holds(result, header["content"], arrays)
    assert len(result.to_pandas())


@pytest.mark.parametrize("file", MODELS, ids=label)
def test_a_model_keeps_its_weights_and_its_report(file):
    stored = torch.load(file, weights_only=True)["torchznn_model"]
    model = tz.load(file)
    weights = model.state_dict()
    for name, value in stored["state"].items():
        assert torch.equal(weights[name], value)
    if stored["report"]:
        assert model.report.notes == stored["report"]["notes"]
        torch.testing.assert_close(model.report.rmse, stored["report"]["rmse"], rtol=0, atol=0)


@pytest.mark.parametrize("file", MODELS, ids=label)
def test_a_model_gives_its_stored_free_run(file):
    log = tz.load(file.with_name("recording.npz"))
    with np.load(HERE / f"{file.parent.name}-free-runs.npz") as runs:
        expected = runs[file.name]
    found = tz.load(file).simulate(log.y[:START_ROWS], log.u)
    np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=1e-10)
