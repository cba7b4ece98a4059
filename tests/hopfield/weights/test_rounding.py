"""Formulas whose value is zero, or next to it, where floating point says otherwise."""

import pytest
import torch

import torchznn as tz

NOTHING = "((t + 0.1)^2 - t^2 - 0.2*t - 0.01)"


@pytest.mark.parametrize(
    "zero", ["sin(pi*t)", f"sign{NOTHING}", f"step{NOTHING} - 1", f"floor{NOTHING}", "t^(1/3)*t^(1/3)*t^(1/3) - t"]
)
def test_a_weight_that_is_zero_by_cancellation(zero):
    net = tz.DiscreteHopfield([[zero]])
    assert all(net(t, [[1], [-1]]).tolist() == [[1], [1]] for t in range(100))
    assert net.certify().verdict == "certified"


def test_the_zeros_of_a_wave_are_ties():
    net = tz.DiscreteHopfield([[0]], "sin(pi*t/2)")
    assert net.run([1], steps=40, trajectory=True).trajectory[1:, 0].tolist() == [1, -1, 1, 1] * 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tiny_threshold_breaks_a_tie_and_a_weights_residue_does_not(dtype):
    W = torch.tensor([[0, 3, -3], [0, 1, 0], [0, 0, 1]], dtype=dtype)
    assert tz.DiscreteHopfield(W, torch.tensor(1e-30, dtype=dtype))(0, [1, 1, 1]).tolist() == [-1, 1, 1]
    W[0, 0] = -torch.finfo(dtype).eps
    assert tz.DiscreteHopfield(W)(0, [1, 1, 1]).tolist() == [1, 1, 1]


def test_a_tie_with_a_threshold_where_the_largest_weight_has_lost_digits():
    net = tz.DiscreteHopfield([["14 - 2.2*t", "0.1*t"], [0, 0]], ["-0.1*t", 0])
    assert net(7, [1, 1]).tolist() == [1, 1]


def test_floor_sees_whole_numbers():
    net = tz.DiscreteHopfield([[0]], "t - floor(10*(0.1*t + 0.7)*(t + 1)/(t + 1)) + 7")
    assert all(net(t, [-1]).item() == 1 for t in range(100))


def test_a_tiny_power_still_grows():
    assert tz.DiscreteHopfield([["2 - t^1e-13"]]).certify().verdict == "unknown"


def test_a_weight_that_underflows_keeps_its_sign():
    net = tz.DiscreteHopfield([["-exp(-t)", 0], [0, 1]])
    assert net(720, [1, 1]).tolist() == [-1, 1]
    assert [net.certify(t0=t0).verdict for t0 in (0, 1000)] == ["refuted", "refuted"]


def test_a_real_formula_may_pass_through_complex_numbers():
    assert tz.DiscreteHopfield([["real(exp(i*t))"]])(3, [1]).item() == -1


def test_energy_up_to_the_last_sample():
    net = tz.DiscreteHopfield(tz.Sampled(torch.arange(6.0), torch.eye(2).expand(6, 2, 2)))
    assert net.run([1, 1], energy=True).energy.tolist() == pytest.approx([-1] * 6)


@pytest.mark.parametrize("weights", [[["1/(t - 100)"]], tz.Scaled("1/(t - 100)", [[1]])])
def test_no_verdict_skips_a_pole(weights):
    with pytest.raises(tz.InputError, match="t = 100"):
        tz.DiscreteHopfield(weights).certify()
    assert tz.DiscreteHopfield(weights).certify(t0=101)
