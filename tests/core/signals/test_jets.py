"""Values with their derivatives: symbolic for formulas, and under every transform."""

import copy
import math
import pickle
import random

import pytest
import torch

import torchznn as tz
from torchznn.core.derivatives import exact_jets
from torchznn.core.signals.base import jets
from torchznn.core.signals.formula import FUNCTIONS, _evaluate, parse

T = torch.linspace(0.11, 0.87, 9, dtype=torch.float64)
BINARY = ("min", "max", "atan2")


def by_autograd(text):
    return exact_jets(lambda t: [_evaluate(parse(text), t, {}) + 0 * t], T)[0]


def agrees(texts):
    for column, text, *ours in zip(range(len(texts)), texts, *(x.T for x in tz.as_signal(texts).jet(T)), strict=True):
        for got, expected in zip(ours, by_autograd(text), strict=True):
            assert torch.allclose(got + 0j, expected + 0j, rtol=1e-9, atol=1e-11), (column, text)


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - set(BINARY)))
def test_the_derivative_of_each_function(name):
    offset = 2 if name == "acosh" else 0
    agrees([f"{name}({offset} + t)", f"3*{name}({offset} + 0.9*sin(t)^2) - t", "1"])
    if name not in ("sign", "floor", "ceil", "step", "erf"):
        agrees([f"{name}(t + i*t^2)", f"{name}(-2 + i*cos(t))", f"{name}({offset} + t)"])


def random_formula(draw, depth):
    if not depth:
        return draw.choice(["t", "t", "0.7", "(2*t - 1)"])
    a, b = random_formula(draw, depth - 1), random_formula(draw, draw.randrange(depth))
    forms = ["({} + {})", "({} - 2*{})", "({} * {})", "({} / (2 + sin({})))", "(2 + cos({}))^tanh({})", "abs({})*{}"]
    forms += ["sin({}) * cos({})", "({})^2 * ({})^3", "2^sin({}) + {}", *(name + "({}, 0.123 + {})" for name in BINARY)]
    return draw.choice(forms).format(a, b)


@pytest.mark.parametrize("seed", range(10))
def test_random_formulas(seed):
    draw = random.Random(seed)
    agrees([random_formula(draw, 4) for _ in range(8)] + ["exp(i*t)^t", "t^(1 + i)"] * (seed % 2))


def test_an_infinite_part_stays_in_its_place():
    assert tz.as_signal(["exp(-1/t^2)", "atan(1/t)", "cos(t)"])(0.0).tolist() == [0, math.pi / 2, 1]
    assert tz.as_signal(["sqrt(t)", "t"]).jet(torch.zeros(1, dtype=torch.float64))[0].tolist() == [[0, 0]]
    assert tz.as_signal("sqrt(max(0, t - 1))").derivative([0.5, 2.0]).tolist() == [0, 0.5]


def test_deep_nesting_and_copies():
    signal = tz.as_signal("sin(" * 150 + "t" + ")" * 150)
    assert signal.derivative(0.0) == 1
    ramp = tz.as_signal("step(t)*t")
    assert ramp.derivative(1.0) == pickle.loads(pickle.dumps(copy.deepcopy(ramp))).derivative(1.0) == 1


def test_the_number_of_calls_does_not_grow_with_the_number_of_terms():
    class Calls(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **kwargs or {})

    def calls(size):
        signal = tz.as_signal([f"sin({k}*t) * cos({k + 1}*t)" for k in range(2, size)])
        signal.jet(T)
        with Calls() as mode:
            signal.jet(T)
        return mode.count

    assert calls(40) == calls(5)


GRID = torch.linspace(0, 1, 6, dtype=torch.float64)
CUBES = [["t^3"], lambda t: t.view(1) ** 3, tz.Sampled(GRID, GRID[:, None] ** 3)]


@pytest.mark.parametrize("source", CUBES)
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_jets_can_be_mapped_and_differentiated_by_time(source, transform):
    signal = tz.as_signal(source)
    for part, slope in enumerate([3 * T**2, 6 * T]):
        found = torch.vmap(transform(lambda t, part=part: jets([signal], t[None])[0][part].sum()))(T)
        assert torch.allclose(found, slope)
    t = T.clone().requires_grad_()
    assert torch.allclose(torch.autograd.grad(signal.derivative(t).sum(), t)[0], 6 * T)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_transforms_reach_what_a_signal_is_made_of(transform):
    def function(p):
        return tz.as_signal(lambda t: p * t**2).derivative(T).sum()

    def opaque(p):
        return tz.as_signal(lambda t: p * math.sin(t)).derivative(T).sum()

    def samples(p):
        return torch.func.functional_call(CUBES[2], {"samples": p * GRID[:, None]}, T).sum()

    p = torch.tensor(2.0, dtype=torch.float64)
    assert transform(function)(p) == pytest.approx(2 * T.sum())
    assert transform(opaque)(p) == pytest.approx(T.cos().sum())
    assert torch.vmap(transform(samples))(p.expand(2))[1] == pytest.approx(T.sum())


def test_a_function_that_hides_its_time_refuses_a_derivative_by_it():
    with pytest.raises(tz.InputError, match="hides t"):
        tz.as_signal(lambda t: math.sin(t)).derivative(T.clone().requires_grad_())
