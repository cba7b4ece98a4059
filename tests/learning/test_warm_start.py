import numpy as np
import pytest
from scipy.signal import lfilter

import torchznn as tz


def record(seed, rows, gain=1.0, second=True, noise=0.01):
    """Two loops that do not interact. Without `second`, the second input rests."""
    random = np.random.default_rng(seed)
    u = random.uniform(-2, 2, (rows // 4, 2)).repeat(4, 0) * [1, second]
    y = np.stack([lfilter([0, 0.3 * own], [1, -0.7], np.tanh(x)) for own, x in zip((gain, 1), u.T, strict=True)], 1)
    return tz.Recording(y + noise * random.normal(size=y.shape), u, 1.0)


@pytest.mark.parametrize(
    "settings", [{"lags": 1, "hidden": 6, "members": 2}, {"states": 2, "hidden": 5, "members": 2, "feedthrough": False}]
)
def test_a_few_rows_change_what_they_show_and_keep_the_rest(settings):
    model = tz.fit(record(0, 400), delay=0, progress=False, **settings)
    changed = record(1, 400, gain=1.3, noise=0)
    before, weights = model.predict(changed).rmse, list(model.parameters())
    assert tz.fit(record(2, 100, gain=1.3, second=False), model, warm_start=True, progress=False) is model
    after = model.predict(changed).rmse
    print(before, after)
    assert after[0] < before[0] / 3 and after[1] < 1.5 * before[1]
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert model.input_range[1, 1] > 1.9
