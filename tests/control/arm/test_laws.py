"""The user's own law and noise, against closed forms and SciPy."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import torchznn as tz
from tests.control.arm.robots import PUMA_START, puma
from torchznn.control.arm import Circle

ARM, Q0 = tz.Arm(), torch.tensor([0.3, 0.8, 0.9], dtype=torch.float64)
START, T = ARM.position(Q0)[:2], torch.linspace(0, 2, 21, dtype=torch.float64)
OFFSET = torch.tensor([0.004, -0.002], dtype=torch.float64)
PATH, SHIFTED = Circle(START, 0.2, 2.0), Circle(START - OFFSET, 0.2, 2.0)


def error(motion):
    return motion.position - motion.target


@pytest.mark.parametrize("method", ["auto", "dopri5"])
def test_the_error_follows_a_custom_law_with_noise(method):
    def law(t, E, z):
        return -(3 + t) * torch.tanh(100 * E) / 100 - 4 * z, E

    def field(t, y):
        return np.r_[-(3 + t) * np.tanh(100 * y[:2]) / 100 - 4 * y[2:] + [0.01 * np.sin(2 * t), 0.005], y[:2]]

    expected = solve_ivp(field, (0, 2), np.r_[OFFSET, 0, 0], t_eval=T, rtol=1e-10, atol=1e-13).y[:2].T
    noise = ["0.01*sin(2*t)", 0.005]
    motion = ARM.track(SHIFTED, Q0, T, law=tz.laws.Custom(law, states=1), noise=noise, method=method)
    np.testing.assert_allclose(error(motion), expected, atol=2e-7)


def test_noise_alone_disturbs_the_linear_law():
    motion = ARM.track(PATH, Q0, T, feedback=5.0, noise=0.02)
    np.testing.assert_allclose(error(motion), (0.004 * (1 - (-5 * T).exp()))[:, None].expand(-1, 2), atol=2e-7)


def test_a_finite_time_law_settles_on_time():
    motion = ARM.track(SHIFTED, Q0, T, law=tz.Law(0.1, tz.activations.SignPower(0.5)))
    expected = OFFSET.sign() * (OFFSET.abs().sqrt() - 0.05 * T[:, None]).clamp(min=0) ** 2
    np.testing.assert_allclose(error(motion), expected, atol=1e-6)


def test_a_prescribed_time_law():
    motion = ARM.track(SHIFTED, Q0, T, law=tz.laws.PrescribedTime(time=1.0))
    assert motion.error[3] > 1e-4
    assert motion.error[10:].max() < 1e-7


def test_a_harmonic_law_removes_a_sine_from_a_pose():
    arm, t = puma(), 4 * T
    path, noise = Circle(arm.pose(PUMA_START), 0.05, 8.0), "0.05*sin(2*t)"
    plain = arm.track(path, PUMA_START, t, noise=noise)
    motion = arm.track(path, PUMA_START, t, noise=noise, law=tz.laws.Harmonic(gain=10.0, frequencies=[2.0]))
    assert plain.error[-4:].max() > 5e-3
    assert max(motion.error[-4:].max(), motion.rotation_error[-4:].max()) < 1e-4


def test_limits_and_drift_free_cycles_work_under_a_law():
    arm = ARM.with_limits(lower={"joint3": 0.82}, max_velocity={"joint1": 0.28})
    law = tz.laws.ActivatedIntegral(gain=20.0, integral_gain=20.0)
    motion = arm.track(Circle(START, 0.2, 4.0), Q0, 2 * T, law=law, noise=0.05, drift_gain=20.0)
    assert motion.q[:, 2].min() == pytest.approx(0.82, abs=1e-6)
    assert motion.velocity[:, 0].abs().max() == pytest.approx(0.28)
    assert motion.error[5:].max() < 1e-6
    assert (motion.q[-1] - Q0).norm() < 1e-4


def test_a_batch_of_gains_and_their_gradients():
    gain = torch.tensor([1.0, 3.0], dtype=torch.float64, requires_grad=True)
    motion = ARM.track(SHIFTED, Q0, T[:6], law=tz.Law(gain))
    expected = OFFSET.norm() * (-0.5 * gain).exp()
    torch.testing.assert_close(motion.error[-1], expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(torch.autograd.grad(motion.error[-1].sum(), gain)[0], -0.5 * expected, rtol=1e-3, atol=0)


def test_a_law_with_a_network():
    law = tz.Law(10.0, integral_gain=25.0)
    exact, estimated = (ARM.track(PATH, Q0, T[:4], law=law, noise=0.1, network=network) for network in (None, "znn"))
    torch.testing.assert_close(estimated.q, exact.q, rtol=0, atol=1e-6)


def test_a_path_out_of_reach_is_reported_under_a_law():
    with pytest.raises(tz.SolverError, match="out of reach") as caught:
        ARM.track(["2 + t", 1], [0, 0, np.pi / 2], T / 2, law=tz.Law(5.0, integral_gain=6.0), noise=0.1)
    assert caught.value.partial.t[-1] == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"law": lambda t, E: -E}, "tz.laws.Custom"),
        ({"noise": [1, 2, 3]}, "the error's 2"),
        ({"noise": 1j}, "must be real"),
        ({"noise": "sqrt(t - 1)"}, "noise is nan"),
    ],
)
def test_bad_laws(arguments, message):
    with pytest.raises(tz.InputError, match=message):
        ARM.track(PATH, Q0, T, **arguments)
