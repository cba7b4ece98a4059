"""A Clifford-valued network, its gains and its starts, from a config or a user's file."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchznn.clifford.algebra import Clifford
from torchznn.clifford.delays.kernels import ExponentialKernel, Kernel
from torchznn.clifford.network import CliffordHopfield
from torchznn.clifford.synchronization import Synchronization
from torchznn.clifford.timescale import TimeScale
from torchznn.core.errors import InputError
from torchznn.core.io.files import PathLike, read_arrays, read_yaml
from torchznn.core.signals.convert import as_signal
from torchznn.core.tensors import as_tensor, positive

GAINS = ("k1", "k2", "k3", "k4")
NAMES = (
    *("algebra", "C", "A", "B", "G", "E", "activation", "lipschitz", "leakage_delay", "delay", "max_delay"),
    *("kernel", "kernel_support", "timescale", *GAINS, "x0", "y0"),
)
_EMPTY = ("", "~", "null", "none")


def read_settings(path: PathLike) -> dict[str, Any]:
    """The settings in a YAML, JSON, .npz or .mat file."""
    if Path(str(path)).suffix.lower() not in (".npz", ".mat"):
        return named(read_yaml(path), path)
    arrays = read_arrays(path)
    return named({k: v.item() if v.dtype.kind == "U" and v.size == 1 else v for k, v in arrays.items()}, path)


def named(settings: Mapping[str, Any], source: PathLike) -> dict[str, Any]:
    """The settings that have a value, under their proper names. Capitals do not matter."""
    proper = {name.lower(): name for name in NAMES}
    found: dict[str, Any] = {}
    for key, value in settings.items():
        if (name := proper.get(key.strip().lower())) is None:
            close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, NAMES, 1))
            raise InputError(f"{source} has the unknown setting {key!r:.80}.{close} Choose from {', '.join(NAMES)}.")
        if name in found:
            raise InputError(f"{source} gives {name} twice; keep one.")
        if not (value is None or (isinstance(value, str) and value.lower() in _EMPTY)):
            found[name] = value
    return found


def _value(value: Any, name: str) -> Any:
    """Numbers as a tensor, also where they are text such as 1e-3 or cos(2); formulas in t as a signal."""
    if isinstance(value, dict):
        raise InputError(f"{name} must be a number or a list in brackets; got {value!r:.80}.")
    try:
        return as_tensor(value if np.iscomplexobj(value) else np.array(value, dtype=float), name, real=True)
    except InputError:
        raise
    except (ValueError, TypeError):
        signal = as_signal(value, name)
    return signal(0.0) if signal.constant else signal


def _numbers(value: Any, name: str) -> Tensor:
    if not isinstance(numbers := _value(value, name), Tensor):
        raise InputError(f"{name} must be constant; of a file's settings only E and delay may depend on t.")
    return numbers


def _positive(value: Any, name: str) -> float:
    return positive(_numbers(value, name).squeeze(), name)


def _per_neuron(value: Any, name: str) -> Tensor:
    """A number, a row, a column, or the diagonal matrix that papers write."""
    numbers = _numbers(value, name).squeeze()
    if numbers.ndim == 2 and numbers.equal(numbers.diag().diag()):
        return numbers.diag()
    if numbers.ndim > 1:
        raise InputError(f"{name} must be a number, a list or a diagonal matrix; got shape {tuple(numbers.shape)}.")
    return numbers


def _timescale(value: Any) -> TimeScale:
    if isinstance(value, str) and value.strip().lower() in ("real", "reals", "r"):
        return TimeScale.real()
    if isinstance(value, dict) and set(value) - {"period"} in ({"intervals"}, {"points"}):
        period = _positive(value["period"], "period") if value.get("period") not in (None, *_EMPTY) else None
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


def build_pair(settings: Mapping[str, Any]) -> tuple[Synchronization, list[Tensor | None]]:
    """The pair that `named` settings describe, and the starts of drive and response where they are given."""
    if missing := [name for name in ("algebra", "C") if name not in settings]:
        raise InputError(f"The network needs {' and '.join(missing)}, as in 'algebra: [0, 3]' and 'C: [1, 1]'.")
    signature = _numbers(settings["algebra"], "algebra").flatten().tolist()
    if len(signature) != 2:
        raise InputError(f"algebra must be [p, q], such as [0, 2] for the quaternions; got {signature!s:.80}.")
    algebra = Clifford(*signature)

    def coefficients(name: str, dims: int) -> Any:
        value = (_value if name == "E" else _numbers)(settings[name], name)
        # MATLAB drops a last dimension of 1, and nobody types one.
        if algebra.dim == 1 and not isinstance(value, Tensor) and len(value.shape) < 2:
            return np.array(settings[name], dtype=object).reshape(-1, 1)
        if algebra.dim == 1 and isinstance(value, Tensor) and value.ndim <= 2:
            return value[..., None] if dims == 3 and value.ndim == 2 else value.reshape(-1, *[1] * (dims - 1))
        return value

    given = {name: coefficients(name, 2 if name == "E" else 3) for name in "ABGE" if name in settings}
    for name in settings.keys() & {"leakage_delay", "max_delay", "delay", "lipschitz"}:
        value = (_value if name == "delay" else _numbers)(settings[name], name)
        given[name] = value.squeeze() if isinstance(value, Tensor) else value
    if "kernel" in settings:
        given["kernel"] = _kernel(settings["kernel"], settings.get("kernel_support"))
    elif "kernel_support" in settings:
        raise InputError("kernel_support is given without a kernel; add one, as in 'kernel: exp(-s)'.")
    network = CliffordHopfield(
        algebra,
        _per_neuron(settings["C"], "C"),
        activation=settings.get("activation"),
        timescale=_timescale(settings.get("timescale", "real")),
        **given,
    )
    pair = Synchronization(network, *(_per_neuron(settings.get(name, 0.0), name) for name in GAINS))
    return pair, [coefficients(name, 2) if name in settings else None for name in ("x0", "y0")]
