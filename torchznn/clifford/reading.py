"""The arguments of a Clifford-valued network, its gains and its starts, from a config or a user's file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchznn.clifford.algebra import Clifford
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.impulses import Impulses
from torchznn.clifford.timescale import TimeScale
from torchznn.clifford.weights import Memristive
from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike
from torchznn.core.io.named import has_value, pick, read_named
from torchznn.core.signals.base import Signal
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, positive

GAINS = ("k1", "k2", "k3", "k4")
_IMPULSES = ("times", "period", "gain", "shift", "function")
_BOUNDS = ("lipschitz", "delayed_lipschitz", "max_leakage_delay", "max_delay")
NAMES = (
    *("algebra", "C", "A", "B", "G", "E", "activation", "delayed_activation", "leakage_delay", "delay", *_BOUNDS),
    *("kernel", "kernel_support", "timescale", *GAINS, "x0", "y0"),
    *("C_outside", "A_outside", "B_outside", "G_outside", "threshold", "switch_by"),
    *(f"impulse_{name}" for name in _IMPULSES),
)


def read_settings(path: PathLike) -> dict[str, Any]:
    """The settings in a YAML, JSON, .npz or .mat file."""
    return named(read_named(path), path)


def named(settings: Mapping[str, Any], source: PathLike) -> dict[str, Any]:
    """The settings that have a value, under their proper names. Capitals do not matter."""
    found = pick(settings, [*NAMES, "impulses"], source)
    if (group := found.pop("impulses", None)) is None:
        return found
    if not isinstance(group, Mapping) or any(name.startswith("impulse_") for name in found):
        raise InputError(f"{source} must give impulses once, as in 'impulses: {{times: [1, 2], gain: -0.5}}'.")
    return found | {f"impulse_{name}": value for name, value in pick(group, _IMPULSES, "impulses").items()}


def read_starts(path: PathLike) -> tuple[Tensor | Signal | None, Tensor | Signal | None]:
    """x0 and y0 in the network's file at `path`, each a state, a history, or None if it is not there.

    >>> _ = open("net.yaml", "w").write("algebra: [0, 0]\\nC: [1, 2]\\nx0: [0.4, 0.6]")
    >>> tz.clifford.read_starts("net.yaml")
    (tensor([0.4000, 0.6000], dtype=torch.float64), None)
    """
    return starts(read_settings(path))


def starts(settings: Mapping[str, Any], columns: bool = False) -> tuple[Tensor | Signal | None, Tensor | Signal | None]:
    """x0 and y0 of `named` settings. With `columns`, those of real neurons keep their axis of coefficients."""

    def start(name: str) -> Tensor | Signal | None:
        if name not in settings:
            return None
        table = _state(settings[name], name, algebra := _algebra(settings))
        lacks_axis = algebra.dim == 1 and (table.ndim < 2 or table.shape[-1] > 1)
        return _value(table[..., None] if columns and lacks_axis else table, name)

    return start("x0"), start("y0")


def gains(settings: Mapping[str, Any]) -> list[Tensor]:
    """k1 to k4 of `named` settings."""
    return [_numbers(_per_neuron(settings.get(name, 0.0), name), name) for name in GAINS]


def network_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the `CliffordHopfield` that `named` settings describe."""
    if missing := [name for name in ("algebra", "C") if name not in settings]:
        raise InputError(f"The network needs {' and '.join(missing)}, as in 'algebra: [0, 3]' and 'C: [1, 1]'.")
    algebra = _algebra(settings)
    given = _weights(settings) | {"algebra": algebra, "timescale": _timescale(settings.get("timescale", "real"))}
    given |= {name: settings.get(name) for name in ("activation", "delayed_activation")}
    given |= {name: _numbers(settings[name], name).squeeze() for name in _BOUNDS if name in settings}
    given |= {name: _delay(settings[name], name) for name in ("leakage_delay", "delay") if name in settings}
    if "E" in settings:
        given["E"] = _state(settings["E"], "E", algebra)
    if "kernel" in settings:
        given["kernel"] = _kernel(settings["kernel"], settings.get("kernel_support"))
    elif "kernel_support" in settings:
        raise InputError("kernel_support is given without a kernel; add one, as in 'kernel: exp(-s)'.")
    return given | {"impulses": _impulses(settings, algebra)}


def _table(value: Any, name: str) -> np.ndarray:
    """Numbers, also where they are text such as 1e-3, or else a table of formulas."""
    if isinstance(value, Mapping):
        raise InputError(f"{name} must be a number or a list in brackets; got {value!r:.80}.")
    if isinstance(value, np.ndarray) and value.dtype.kind == "c":
        raise InputError(f"{name} must be real; give real and imaginary parts along a last axis.")
    try:
        return np.array(value, dtype=float)
    except (ValueError, TypeError):
        table = np.array(value, dtype=object)
    if any(isinstance(entry, list) for entry in table.flat):
        raise InputError(f"{name} has rows of different lengths.")
    return table


def _value(value: Any, name: str) -> Tensor | Signal:
    signal = as_signal(_table(value, name), name)
    return as_tensor(signal(0.0), name, real=True) if signal.constant else signal


def _numbers(value: Any, name: str) -> Tensor:
    if not isinstance(numbers := _value(value, name), Tensor):
        raise InputError(f"{name} must be constant; it cannot depend on t.")
    return numbers


def _positive(value: Any, name: str) -> float:
    return positive(_numbers(value, name).squeeze(), name)


def _algebra(settings: Mapping[str, Any]) -> Clifford:
    signature = _numbers(settings.get("algebra", ()), "algebra").flatten().tolist()
    if len(signature) != 2:
        raise InputError(f"algebra must be [p, q], such as [0, 2] for the quaternions; got {signature!s:.80}.")
    return Clifford(*signature)


def _per_neuron(value: Any, name: str) -> np.ndarray:
    """A number, a row, a column, or the diagonal matrix that papers write."""
    table = _table(value, name).squeeze()
    square = table.ndim == 2 and len(table) == table.shape[1]
    if square and not _numbers(table[~np.eye(len(table), dtype=bool)], f"{name} off its diagonal").any():
        return table.diagonal()
    if table.ndim > 1:
        raise InputError(f"{name} must be a number, a list or a diagonal matrix; got shape {table.shape}.")
    return table


def _state(value: Any, name: str, algebra: Clifford) -> np.ndarray:
    """MATLAB has no vectors, so a real state may be a row or a column."""
    table = _table(value, name)
    return table.ravel() if algebra.dim == 1 and table.ndim <= 2 and table.squeeze().ndim < 2 else table


def _delay(value: Any, name: str) -> np.ndarray:
    table = _table(value, name)
    if name == "delay" and table.ndim == 2 and table.shape[1] == 1 < len(table):
        raise InputError(
            "delay is a column, which could be one for each source j or one for each target i. Give a row for the "
            "sources, or the whole matrix."
        )
    return table.squeeze()


def _weights(settings: Mapping[str, Any]) -> dict[str, Any]:
    def table(name: str) -> np.ndarray:
        values = (_per_neuron if name[0] == "C" else _table)(settings[name], name)
        return values.reshape(()) if values.shape == (1,) else values

    weights: dict[str, Any] = {name: table(name) for name in "CABG" if name in settings}
    switched = [name for name in "CABG" if f"{name}_outside" in settings]
    if bool(switched) != ("threshold" in settings) or ("switch_by" in settings and not switched):
        raise InputError("A memristive weight needs both a threshold and a second value, such as A_outside beside A.")
    for name in switched:
        if name not in weights:
            raise InputError(f"{name}_outside needs {name}, the weight at states inside the threshold.")
        inside, outside = (_numbers(table(key), key) for key in (name, f"{name}_outside"))
        threshold = _numbers(settings["threshold"], "threshold").squeeze()
        weights[name] = Memristive(inside, outside, threshold, str(settings.get("switch_by", "target")).lower())
    return weights


def _impulses(settings: Mapping[str, Any], algebra: Clifford) -> Impulses | None:
    given = {name: settings[key] for name in _IMPULSES if (key := f"impulse_{name}") in settings}
    if not given:
        return None
    if "times" not in given:
        raise InputError("The impulses need their times, as in 'impulse_times: [1, 2]'.")
    shift = _state(given.get("shift", 0.0), "impulse_shift", algebra)
    return Impulses(
        _numbers(given["times"], "impulse_times"),
        _per_neuron(given.get("gain", 0.0), "impulse_gain"),
        shift.reshape(()) if shift.size == 1 else shift,
        given.get("function"),
        _positive(given["period"], "impulse_period") if "period" in given else None,
    )


def _timescale(value: Any) -> TimeScale:
    if isinstance(value, str) and value.strip().lower() in ("real", "reals", "r"):
        return TimeScale.real()
    if isinstance(value, dict) and set(value) - {"period"} in ({"intervals"}, {"points"}):
        period = _positive(value["period"], "period") if has_value(value.get("period")) else None
        if "points" in value:
            return TimeScale.points(_numbers(value["points"], "points"), period)
        if isinstance(value["intervals"], list):
            return TimeScale.intervals([_numbers(item, "intervals").tolist() for item in value["intervals"]], period)
    elif not isinstance(value, dict) and not (isinstance(value, str) and value.isalpha()):
        numbers = _numbers(value, "timescale")
        if numbers.numel() == 1:
            return TimeScale.discrete(numbers.item())
        if numbers.ndim == 2 and numbers.shape[1] == 2:
            return TimeScale.intervals(numbers)
        return TimeScale.intervals(numbers.tolist()) if numbers.shape == (2,) else TimeScale.points(numbers.squeeze())
    raise InputError(
        "timescale must be real, a step such as 0.1, a list of points, or {intervals: [[0, 0.5], 0.75], period: 1}; "
        f"got {value!r:.80}."
    )


def _kernel(value: Any, support: Any) -> ExponentialKernel | Kernel:
    if support is not None:
        function = value if isinstance(value, str) else _numbers(value, "kernel").squeeze()
        return Kernel(function, _positive(support, "kernel_support"))
    try:
        rate = _numbers(value, "kernel").squeeze()
    except InputError:
        return Kernel(value)
    return ExponentialKernel(rate)
