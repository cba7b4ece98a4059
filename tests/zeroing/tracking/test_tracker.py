import math

import numpy as np
import pytest
import torch

import torchznn as tz


def moving(t, rows, columns, seed=0, dtype=torch.float64):
    """Well-conditioned samples (T, rows, columns) whose ranges turn."""
    base, first, second = torch.randn(3, rows, columns, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    t = t[:, None, None]
    return 4 * torch.eye(rows, columns) + 0.4 * (base + first * t.sin() + second * (2 * t).cos())


def grid(dt, samples):
    return torch.arange(samples, dtype=torch.float64) * dt


def pinv(A):
    return torch.from_numpy(np.linalg.pinv(A.numpy(), 1e-13))


def misses(tracker, exact, *records):
    predicted = torch.stack([tracker.step(*sample) for sample in zip(*records, strict=True)])
    return (predicted[:-1] - exact[1:]).flatten(1).norm(dim=1)


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("share", [None, 0.5])
def test_measured_order(order, share):
    errors = []
    for dt in (0.004, 0.002):
        t = grid(dt, round(0.6 / dt) + 1)
        A, B = moving(t, 5, 3), moving(t, 5, 2, 1)
        errors.append(misses(tz.Tracker(dt, order, share and share / dt), pinv(A) @ B, A, B)[-1])
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.12)


@pytest.mark.parametrize("shape", [(4, 4), (6, 3), (3, 6)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_every_problem_matches_numpy(shape, dtype):
    t = grid(1e-3, 12)
    A, B, C = moving(t, *shape, dtype=dtype), moving(t, shape[0], 4, 1), moving(t, 2, 4, 2, dtype)
    X = pinv(A)
    Y = X @ B.to(dtype)
    for exact, records in ((X, [A]), (Y, [A, B]), (Y[..., 0], [A, B[..., 0]]), (Y @ pinv(C), [A, B, C])):
        assert misses(tz.Tracker(1e-3), exact, *records)[3:].max() < 1e-10


def test_deficient_rank_with_a_turning_null_space():
    t = grid(1e-3, 30)
    A = moving(t, 5, 2) @ moving(t, 2, 4, 1)
    B = A @ moving(t, 4, 1, 2)
    assert misses(tz.Tracker(1e-3), pinv(A), A)[3:].max() < 1e-10
    assert misses(tz.Tracker(1e-3), pinv(A) @ B, A, B)[3:].max() < 1e-9


@pytest.mark.parametrize("condition", [1e2, 1e4, 1e5, 1e7, 1e10])
def test_rounding_error_grows_with_the_condition_number_and_not_its_square(condition):
    U, V = (torch.linalg.qr(torch.randn(rows, 6, dtype=torch.float64))[0] for rows in (9, 6))
    values = torch.logspace(0, -math.log10(condition), 6, dtype=torch.float64)
    A, X = U * values @ V.T, V / values @ U.T
    y = torch.randn(6, dtype=torch.float64)
    assert (tz.Tracker(1.0).step(A) - X).norm() < 1e-14 * condition * X.norm()
    assert (tz.Tracker(1.0).step(A, A @ y) - y).norm() < 1e-14 * condition


def test_the_miss_obeys_the_stated_law():
    tracker, decay = tz.Tracker(0.01, 3, gain=30.0), 0.7
    b = torch.randn(260, 1, dtype=torch.float64)
    y = torch.stack([tracker.step([[1.0]], value) for value in b])
    miss = (b[1:] - y[:-1]).flatten().numpy()
    law = np.convolve(miss, np.poly([decay] * 3), "valid")
    assert law[-50:] == pytest.approx(np.diff(b.flatten().numpy(), 3)[-50:], abs=1e-9)


def test_a_low_gain_averages_noise_from_the_start():
    t = grid(1e-3, 600)
    clean = (1 + t + t**2)[:, None]
    noisy = clean + 1e-2 * torch.randn_like(clean)
    tracker = tz.Tracker(1e-3, order=3, gain=10.0)
    error = misses(tracker, clean, torch.ones(600, 1, 1), noisy)
    assert error[20:].max() < 3e-2
    assert error[300:].square().mean().sqrt() < 3e-3
    assert tracker.restarts == 0


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("gain", [None, 300.0])
def test_recovers_from_a_jump_and_from_the_jump_back(order, gain):
    t = grid(1e-3, 100)
    A = moving(t, 5, 3)
    A[40:60] = -3 * moving(t, 5, 3, 1)[40:60]
    tracker = tz.Tracker(1e-3, order, gain)
    error = misses(tracker, pinv(A), A)
    assert tracker.restarts == 2
    for jump in (40, 60):
        assert error[jump : jump + 18].max() < 1e-3
        assert error[jump + order - 1 : jump + 18].max() < 100 * error[30]


@pytest.mark.parametrize("gain", [None, 300.0])
@pytest.mark.parametrize("glitch", [slice(20, 21), slice(20, 22), slice(20, 23), slice(2, 40), slice(3, 40)])
def test_a_short_glitch_or_an_early_jump_causes_no_overshoot(glitch, gain):
    A = moving(grid(1e-3, 40), 5, 3)
    A[glitch] *= -2
    exact = pinv(A)
    held = exact.diff(dim=0).norm(dim=(1, 2))
    error = misses(tz.Tracker(1e-3, gain=gain), exact, A)
    assert (error < 1.01 * held).all()
    assert error[-1] < 1e-4 * held[-1]


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("gain", [None, 300.0])
@pytest.mark.parametrize("size", [-2, 1.3, 1e6])
def test_the_third_sample_shows_a_jump_between_the_first_two(order, gain, size):
    A = moving(grid(1e-3, 20), 5, 3)
    A[0] *= size
    tracker = tz.Tracker(1e-3, order, gain)
    error = misses(tracker, pinv(A), A)
    held = pinv(A).diff(dim=0).norm(dim=(1, 2))
    assert tracker.restarts == 1 and (error[2:] < 1.01 * held[2:]).all() and error[-1] < 0.2 * held[-1]


@pytest.mark.parametrize(("dtype", "unit"), [(torch.float64, 1e-18), (torch.float64, 1e18), (torch.float32, 1e-8)])
def test_an_equation_in_other_units_is_no_lost_rank(dtype, unit):
    A, y = moving(grid(1.0, 1), 3, 3)[0], torch.tensor([1.0, -2.0, 3.0], dtype=torch.float64)
    A[1] *= unit
    torch.testing.assert_close(tz.Tracker(1.0).step(A.to(dtype), (A @ y).to(dtype)), y.to(dtype))


def test_autocast_changes_nothing():
    A = moving(grid(1e-2, 8), 5, 3).float()
    with torch.autocast("cpu"):
        inside = tz.Tracker(1e-2).run(A)
    assert torch.equal(inside.y, tz.Tracker(1e-2).run(A).y)


@pytest.mark.parametrize("bend", [-1, 1])
def test_a_lost_sample_causes_no_overshoot(bend):
    t = grid(1e-3, 30)
    b = (t + bend * t**2)[torch.arange(30) != 20, None]
    error = misses(tz.Tracker(1e-3), b, torch.ones(29, 1, 1), b)
    assert error.max() < 1.1e-3
    assert error[22:].max() < 1e-12


def test_a_sudden_ramp_is_not_a_jump_at_every_sample():
    b = (grid(1.0, 30) - 10).clamp(min=0)[:, None]
    assert misses(tz.Tracker(1.0), b, torch.ones(30, 1, 1), b)[13:].max() == 0


def test_a_low_gain_averages_quantised_data():
    clean = 1.3 * grid(1e-3, 1000)[:, None]
    tracker = tz.Tracker(1e-3, order=2, gain=20.0)
    error = misses(tracker, clean, torch.ones(1000, 1, 1), (20 * clean).round() / 20)
    # The samples are off by up to 0.025, and step 26 times.
    assert error[500:].max() < 0.01
    assert tracker.restarts <= 5


def test_the_highest_gain_is_taken_with_a_rounded_dt():
    assert tz.Tracker(torch.tensor(1e-3), gain=1000).step([[2.0]]).item() == pytest.approx(0.5)


def test_smooth_data_never_restart_it():
    t = grid(1e-2, 800)
    spline = tz.Sampled(torch.arange(9), torch.randn(9, 1, dtype=torch.float64))(t)
    for b in (t.sin()[:, None], ((t - 4) ** 7)[:, None], spline):
        assert tz.Tracker(1e-2).run(torch.ones(800, 1, 1), b).stats["restarts"] == 0


def test_members_of_a_batch_are_independent():
    t = grid(1e-3, 30)
    A, B = torch.stack([moving(t, 4, 3, seed) for seed in (0, 1)], 1), moving(t, 4, 2, 2)
    A[15:, 1] *= 2
    together = tz.Tracker(1e-3).run(A, B[:, None])
    assert together.stats["restarts"] == 1
    for member in (0, 1):
        alone = tz.Tracker(1e-3).run(A[:, member], B)
        torch.testing.assert_close(together.y[:, member], alone.y, rtol=0, atol=1e-13)


def test_run_reports_measured_errors():
    t = grid(0.01, 20)
    A = moving(t, 3, 2)
    sol, exact = tz.Tracker(0.01, 2).run(A.numpy(), t0=1.0), pinv(A)
    torch.testing.assert_close(sol.t, 1 + t[1:])
    torch.testing.assert_close(sol.y[1:], 2 * exact[1:-1] - exact[:-2])
    torch.testing.assert_close(sol.residual, (sol.y - exact[1:]).norm(dim=(1, 2)))
    torch.testing.assert_close(sol.errors["held"], exact.diff(dim=0).norm(dim=(1, 2)))


def test_a_refused_sample_changes_nothing():
    t = grid(1e-3, 8)
    A, B = moving(t, 3, 2), moving(t, 3, 1, 1)
    tracker, twin = tz.Tracker(1e-3), tz.Tracker(1e-3)
    for k in range(8):
        bad = [(A[k] * math.nan, B[k], "A must be finite"), (A[k], B[k] / 0, "B must be finite")]
        bad += [(A[k].float() * math.nan, B[k].float(), "finite"), (A[k], B[k] * 1j * math.nan, "finite")]
        if k:
            bad += [(A[k, :2], B[k, :2], r"earlier ones had A of shape \(3, 2\)"), (A[k], None, "reset")]
        for a, b, message in bad:
            with pytest.raises(tz.InputError, match=message):
                tracker.step(a, b)
        y = tracker.step(A[k], B[k])
        assert torch.equal(y, twin.step(A[k], B[k]))
        y.zero_()
    tracker.reset()
    assert tracker.step([[2.0]]).item() == pytest.approx(0.5)
    assert tracker.error is None
    tracker.step([[4.0]])
    assert tracker.error.item() == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tz.Tracker(0), "dt must be"),
        (lambda: tz.Tracker(1e-3, order=5), "1 to 4"),
        (lambda: tz.Tracker(1e-3, gain=2500), "unstable.*at most 1000"),
        (lambda: tz.Tracker(1e-3).step([1.0, 2.0]), "needs A of shape"),
        (lambda: tz.Tracker(1e-3).step([[1.0]], [1.0, 2.0]), "needs A of shape"),
        (lambda: tz.Tracker(1e-3).step([[1.0]], C=[[1.0]]), "needs A of shape"),
        (lambda: tz.Tracker(1e-3).step(torch.ones(2, 1, 1), torch.ones(3, 1, 1)), "do not broadcast"),
        (lambda: tz.Tracker(1e-3).run(torch.ones(4, 1, 1), torch.ones(3, 1)), "time first"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tz.InputError, match=message):
        call()


def test_gradients():
    A = moving(grid(0.1, 5), 3, 2).requires_grad_()
    assert torch.autograd.gradcheck(lambda A: tz.Tracker(0.1).run(A).y, [A], fast_mode=True)


def test_dtype_and_device_follow_the_samples(device):
    A = moving(grid(1e-2, 12), 3, 2)
    A[8:] *= 2
    samples = A.to(device, torch.float32)
    with torch.device("meta"):
        sol = tz.Tracker(1e-2).run(samples)
    assert (sol.y.dtype, sol.y.device.type, sol.residual.dtype) == (torch.float32, device, torch.float32)
    assert (sol.y[-1].cpu() - pinv(A)[-1]).abs().max() < 1e-4
