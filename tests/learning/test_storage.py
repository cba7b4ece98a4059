import base64
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

import torchznn as tz
from torchznn.learning import storage

pytestmark = pytest.mark.filterwarnings("ignore")

U = torch.sin(torch.arange(120.0).double() ** 2 / 100)
DATA = tz.Recording(torch.sin(U.cumsum(0) / 4), U, 0.5, output_names=["level"])


def trainer(**options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", logger=False, **{**quiet, "max_epochs": -1, **options})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "settings",
    [{"members": 2, "angles": [0]}, {"model": tz.PCNN, "order": 2, "network": "rbf"}, {"ahead": 2, "hidden": [3, 2]}],
)
def test_a_model_comes_back_as_it_was(settings, dtype):
    model = tz.fit(DATA.to(dtype), epochs=1, approach="direct", delay=1, progress=False, **settings)
    model.save("model.bin")
    loaded = tz.load("model.bin")
    assert type(loaded) is type(model) and {x.dtype for x in loaded.state_dict().values()} == {dtype}
    assert torch.equal(loaded.simulate(DATA.y[:9], DATA.u), model.simulate(DATA.y[:9], DATA.u))
    assert str(loaded.report) == str(model.report) and "level" in str(loaded.report)
    assert loaded.report.baseline.predict(DATA).rmse == model.report.baseline.predict(DATA).rmse


def test_a_changed_dt_is_stored():
    tz.RKNN(1, dt=0.1).with_dt(0.2).save("model.pt")
    assert tz.load("model.pt").dt == 0.2


def test_a_users_module_must_be_given_again():
    model = tz.ETUNI(1, network=nn.Linear(1, 1))
    model.save("model.pt")
    assert torch.equal(tz.load("model.pt", nn.Linear(1, 1)).simulate([1], steps=3), model.simulate([1], steps=3))
    with pytest.raises(tz.InputError, match="network="):
        tz.load("model.pt")
    with pytest.raises(tz.InputError, match="do not fit"):
        tz.load("model.pt", nn.Sequential(nn.Linear(1, 1)))


def test_format_version_1_opens():
    def tensor(values):
        return torch.tensor(values, dtype=torch.float64)

    settings = {"outputs": 1, "inputs": 1, "dt": 0.5, "hidden": [1], "lags": 2, "input_lags": 1, "feedthrough": True}
    settings |= {"delay": [0], "network": "mlp", "skip": True, "angles": [], "integrating": False, "ahead": 1}
    state = {"offset": [1], "scale": [2], "output_range": [[-99], [99]], "input_range": [[-9], [9]]}
    state |= {"features.center": [1, 0, 0, 0], "features.spread": [2, 1, 1, 1], "network.linear": [[1, 2, 3, 4, 5]]}
    state |= {"network.layers.0": [[0, 0, 0, 0, 50]], "network.layers.1": [[7]]}
    stored = {"version": 1, "kind": "etuni", "settings": settings, "report": None}
    torch.save({"torchznn_model": {**stored, "state": {name: tensor(x) for name, x in state.items()}}}, "old.pt")
    net = 1 * (3 - 1) / 2 + 2 * (3 - 2) + 3 * 0.1 + 4 * 0.2 + 5 + 7
    assert tz.load("old.pt").simulate([2, 3], [0, 0.1, 0.2])[2].item() == pytest.approx(3 + 0.5 * (1 + 2 * net))


class Payload:
    def __reduce__(self):
        return base64.b64decode, ("",)


def test_bad_files(tmp_path):
    model = tz.ETUNI(1, hidden=50)
    model.save(path := tmp_path / "model.pt")
    whole = path.read_bytes()
    at = whole.index(model.network.layers[0].detach().numpy().tobytes()) + 20
    for content, message in [
        (whole[: len(whole) // 2], "damaged"),
        (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], "checksum"),
        (b"t,y\n0,1\n", "cannot be read"),
    ]:
        path.write_bytes(content)
        with pytest.raises(tz.InputError, match=message):
            tz.load(path)
    for content, message in [
        ({storage.KEY: {**model.pack(), "version": 3}}, "format version 3.*Upgrade"),
        ({storage.KEY: {**model.pack(), "kind": "os.system"}}, "cannot be read"),
        ({storage.KEY: Payload()}, "cannot be read"),
        (model.state_dict(), "holds no torchznn model"),
    ]:
        torch.save(content, path)
        with pytest.raises(tz.InputError, match=message):
            tz.load(path)


@pytest.mark.parametrize(("optimizer", "stop"), [("lm", 7), ("lm", 10), ("lm", 13), ("ekf", 7), ("adam", 7)])
def test_a_resumed_run_equals_an_unbroken_one(optimizer, stop):
    settings = {"optimizer": optimizer, "windows": [1, 8], "epochs": 5, "members": 2, "delay": 0, "progress": False}
    whole = tz.fit(DATA, **settings)
    part = tz.fit(DATA, trainer=(first := trainer(max_epochs=stop)), **settings)
    first.save_checkpoint("last.ckpt", weights_only=False)
    assert "stopped at" in str(part.report) and tz.load("last.ckpt").predict(DATA).rmse == part.predict(DATA).rmse
    resumed = tz.fit(DATA, trainer=trainer(), resume="last.ckpt", **settings)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_state_space_fit_resumes_exactly():
    settings = {"states": 2, "hidden": 2, "epochs": 6, "delay": 0, "feedthrough": False, "progress": False}
    part = tz.fit(DATA, trainer=(first := trainer(max_epochs=3)), **settings)
    first.save_checkpoint("last.ckpt", weights_only=False)
    assert "stopped at" in str(part.report) and tz.load("last.ckpt").predict(DATA).rmse == part.predict(DATA).rmse
    resumed = tz.fit(DATA, trainer=trainer(), resume="last.ckpt", **settings)
    torch.testing.assert_close(resumed.state_dict(), tz.fit(DATA, **settings).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"lags": 2, "members": 1}, {"states": 2, "hidden": 2, "feedthrough": False}])
def test_the_stock_callbacks_follow_the_validation_error(settings, tmp_path):
    stopping = EarlyStopping("validation/free_run", min_delta=0.5, patience=4)
    keeping = ModelCheckpoint(tmp_path, monitor="validation/free_run")
    stock = trainer(callbacks=[stopping, keeping], enable_checkpointing=True)
    model = tz.fit(DATA[:80], validation=DATA[80:], trainer=stock, delay=0, progress=False, **settings)
    assert 0 < stopping.stopped_epoch < 10 and "stopped at" in str(model.report)
    error = tz.load(keeping.best_model_path).predict(DATA[80:]).rmse / DATA.y[:80].std()
    assert float(keeping.best_model_score) == pytest.approx(float(error), rel=1e-4)


def test_a_released_checkpoint_resumes():
    folder = Path(__file__).parents[1] / "released" / "1e4f946"
    log, stored = tz.load(folder / "recording.npz"), tz.load(folder / "last.ckpt")
    resumed = tz.fit(log, hidden=4, members=2, trainer=trainer(), resume=folder / "last.ckpt", progress=False)
    assert resumed.predict(log).rmse < 1.2 * stored.predict(log).rmse


def test_what_cannot_be_resumed():
    settings = {"windows": [1], "epochs": 2, "members": 1, "delay": 0, "progress": False}
    model = tz.fit(DATA, trainer=(first := trainer()), **settings)
    first.save_checkpoint("last.ckpt", weights_only=False)
    model.save("model.pt")
    finished = tz.fit(DATA, trainer=trainer(), resume="last.ckpt", **settings)
    torch.testing.assert_close(finished.state_dict(), model.state_dict())
    for data, more, path, message in [
        (DATA[:100], {}, "last.ckpt", "other data"),
        (DATA, {"lags": 2, "seed": 3}, "last.ckpt", "lags.*seed"),
        (DATA, {}, "model.pt", "without its training"),
    ]:
        with pytest.raises(tz.InputError, match=message):
            tz.fit(data, trainer=trainer(), resume=path, **settings, **more)
