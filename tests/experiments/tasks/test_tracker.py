import numpy as np
import pytest
from scipy.io import savemat

import torchznn as tz

T = 5 + 0.01 * np.arange(30)
A = np.array([[2.0, 0.0], [0.0, 1.0], [1.0, 1.0]]) + np.sin(T)[:, None, None] * np.eye(3, 2) / 2


def test_the_pseudoinverse_of_a_recording(run_task):
    np.savez("samples.npz", t=T, A=A)
    metrics, folder = run_task("simulate", "experiment=tracker", "path=samples.npz")
    sol = tz.load(folder / "solution.npz")
    np.testing.assert_allclose(sol.t, T[1:])
    np.testing.assert_allclose(sol.y[3:], np.linalg.pinv(A[4:]), atol=1e-7)
    assert metrics["error"] < 1e-4 * metrics["held_error"]


def test_a_matlab_file_with_a_constant_right_side(run_task):
    savemat("samples.mat", {"t": T, "A": A.transpose(1, 2, 0), "B": np.ones((3, 1))})
    _, folder = run_task("simulate", "experiment=tracker", "path=samples.mat", "order=3")
    np.testing.assert_allclose(
        tz.load(folder / "solution.npz").y[-1], np.linalg.pinv(A[-1]) @ np.ones((3, 1)), atol=1e-5
    )


def test_a_missing_sample_is_named(run_task):
    np.savez("samples.npz", t=np.delete(T, 10), A=np.delete(A, 10, 0))
    with pytest.raises(tz.InputError, match=r"steps by 0.02 after t = 5.09"):
        run_task("simulate", "experiment=tracker", "path=samples.npz")
