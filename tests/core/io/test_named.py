from pathlib import Path

import numpy as np
import pytest
from scipy import io

import torchznn as tz
from torchznn.core.io.named import pick, read_named


def test_every_format_gives_the_same_names():
    Path("a.yaml").write_text("gain: 2\nActivation: tanh\n")
    Path("a.json").write_text('{"gain": 2, "Activation": "tanh"}')
    np.savez("a.npz", gain=2, Activation="tanh")
    io.savemat("a.mat", {"gain": 2, "Activation": "tanh"})
    for name in ["a.yaml", "a.json", "a.npz", "a.mat"]:
        found = pick(read_named(name), ["gain", "activation", "delay"], name)
        assert list(found) == ["gain", "activation"]
        assert found["activation"] == "tanh" and np.array(found["gain"], float).item() == 2


def test_in_a_workspace_the_exact_name_wins():
    assert pick({"b": 1, "B": 2, "a": 3, "other": 4}, ["A", "B"], "file", ignore_others=True) == {"A": 3, "B": 2}


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ({"wieghts": 1}, "unknown entry 'wieghts'. Did you mean weights"),
        ({"weights": 1, "w": 2}, "weights twice, as weights and as w"),
        ({"weights": "~", "theta": 1}, "has no weights; it holds theta"),
    ],
)
def test_bad_entries(found, message):
    with pytest.raises(tz.InputError, match=message):
        pick(found, ["weights", "theta"], "file", needed=["weights"], aliases={"W": "weights"})
