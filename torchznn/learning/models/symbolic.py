"""A step as a CasADi function: its torch operations are traced once, and replayed on arrays of CasADi's symbols."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchznn.core.errors import InputError, import_extra

# Operations that only move entries about. They run in torch, on the entries' numbers.
_MOVES = frozenset(
    [
        "_to_copy",
        "_unsafe_view",
        "alias",
        "cat",
        "clone",
        "constant_pad_nd",
        "copy",
        "detach",
        "expand",
        "flip",
        "index",
        "index_select",
        "permute",
        "repeat",
        "roll",
        "select",
        "select_scatter",
        "slice",
        "slice_scatter",
        "split",
        "split_with_sizes",
        "squeeze",
        "stack",
        "t",
        "transpose",
        "unbind",
        "unfold",
        "unsqueeze",
        "view",
    ]
)
# Operations that read only the shape of their argument.
_SHAPE_ONLY = frozenset(
    ["empty_like", "full_like", "new_empty", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"]
)
_SAME_NAME = [
    "acos",
    "asin",
    "atan",
    "atan2",
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log10",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]


def _elementwise(casadi: Any) -> dict[str, Callable[..., Any]]:
    """What each of torch's elementwise operations does to scalars."""

    def clamp(x: Any, low: Any = None, high: Any = None) -> Any:
        x = x if low is None else casadi.fmax(x, low)
        return x if high is None else casadi.fmin(x, high)

    def sigmoid(x: Any) -> Any:
        return (1 + casadi.tanh(x / 2)) / 2

    def gelu(x: Any, approximate: str = "none") -> Any:
        if approximate == "tanh":
            return x * (1 + casadi.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        return x * (1 + casadi.erf(x / math.sqrt(2))) / 2

    def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
        return casadi.fmax(x, 0) + casadi.log1p(casadi.exp(-casadi.fabs(beta * x))) / beta

    return {
        **{name: getattr(casadi, name) for name in _SAME_NAME},
        **{name: getattr(operator, name) for name in ("mul", "neg", "pow", "lt", "le", "gt", "ge", "eq", "ne")},
        "add": lambda a, b, alpha=1: a + alpha * b,
        "sub": lambda a, b, alpha=1: a - alpha * b,
        "rsub": lambda a, b, alpha=1: b - alpha * a,
        "addcmul": lambda a, b, c, value=1: a + value * b * c,
        "div": lambda a, b: a / b,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / casadi.sqrt(x),
        "abs": casadi.fabs,
        "maximum": casadi.fmax,
        "minimum": casadi.fmin,
        "where": casadi.if_else,
        "bitwise_and": casadi.logic_and,
        "bitwise_or": casadi.logic_or,
        "bitwise_not": casadi.logic_not,
        "clamp": clamp,
        "clamp_min": casadi.fmax,
        "clamp_max": casadi.fmin,
        "relu": lambda x: casadi.fmax(x, 0),
        "leaky_relu": lambda x, slope=0.01: casadi.if_else(x > 0, x, slope * x),
        "sigmoid": sigmoid,
        "silu": lambda x: x * sigmoid(x),
        "gelu": gelu,
        "softplus": softplus,
    }


def _sum(x: np.ndarray, dims: Any = None, keepdim: bool = False) -> np.ndarray:
    return np.asarray(x.sum(tuple(dims) if dims else None, keepdims=keepdim, initial=0.0), object)


def _mean(x: np.ndarray, dims: Any = None, keepdim: bool = False) -> np.ndarray:
    total = _sum(x, dims, keepdim)
    return np.asarray(total * (total.size / x.size), object)


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a @ b if a.shape[-1] else np.zeros(a.shape, float) @ np.zeros(b.shape, float)


_CONTRACTIONS: dict[str, Callable[..., Any]] = {
    "mm": _product,
    "bmm": _product,
    "mv": _product,
    "addmm": lambda bias, a, b: bias + _product(a, b),
    "sum": _sum,
    "mean": _mean,
}


def _as_objects(value: Any) -> Any:
    return value.double().numpy(force=True).astype(object) if isinstance(value, Tensor) else value


def _moved(operation: Any, arguments: tuple, options: dict[str, Any]) -> Any:
    pool: list[Any] = []

    def numbered(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [numbered(item) for item in value]
        if not (isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.is_floating_point())):
            return value
        first = len(pool)
        pool.extend(_as_objects(value).flat)
        return torch.arange(first, len(pool), dtype=torch.float64, device="cpu").reshape(value.shape)

    numbers = numbered(arguments)
    if operation.overloadpacket.__name__ == "constant_pad_nd":
        pool.append(arguments[2] if len(arguments) > 2 else 0.0)
        numbers = [*numbers[:2], len(pool) - 1]
    entries = np.empty(len(pool), object)
    for place, entry in enumerate(pool):
        entries[place] = entry
    result = operation(*numbers, **{name: value for name, value in options.items() if name != "dtype"})
    gathered = [entries[part.long().numpy().ravel()].reshape(part.shape) for part in _listed(result)]
    return gathered[0] if isinstance(result, Tensor) else gathered


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class _Replay(torch.fx.Interpreter):
    """Runs a traced graph in which symbolic values are NumPy arrays of objects, and constants stay tensors."""

    def __init__(self, graph: torch.fx.GraphModule, casadi: Any) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.elementwise = _elementwise(casadi)

    def call_function(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        symbolic = any(isinstance(item, np.ndarray) for value in args for item in _listed(value))
        if target is operator.getitem or not symbolic:
            return target(*args, **kwargs)
        name = target.overloadpacket.__name__
        if name in _MOVES:
            return _moved(target, args, kwargs)
        if name in _SHAPE_ONLY:
            return target(torch.zeros(args[0].shape, dtype=torch.float64, device="cpu"), *args[1:], **kwargs)
        values = [_as_objects(value) for value in args]
        # NumPy reads the processor's flags after each loop, and CasADi leaves some set.
        with np.errstate(all="ignore"):
            if name in _CONTRACTIONS:
                return np.asarray(_CONTRACTIONS[name](*values, **kwargs), object)
            if name in self.elementwise:
                function = np.frompyfunc(functools.partial(self.elementwise[name], **kwargs), len(values), 1)
                return function(*values, out=np.empty(np.broadcast_shapes(*map(np.shape, values)), object))
        raise InputError(f"to_casadi cannot translate torch's operation {name}; write the model without it.")


def to_casadi(step: nn.Module, states: int, inputs: int) -> Any:
    """`step`, which maps (1, states) and (1, inputs) to the next state and its outputs, as a `casadi.Function`."""
    from torch.fx.experimental.proxy_tensor import make_fx

    casadi = import_extra("casadi", "casadi", "to_casadi")
    step = copy.deepcopy(step).to("cpu", torch.float64).requires_grad_(False)
    example = [torch.ones(1, size, dtype=torch.float64, device="cpu") for size in (states, inputs)]
    try:
        graph = make_fx(torch.func.functionalize(step))(*example)
    except RuntimeError as error:
        raise InputError(
            f"to_casadi cannot trace this model: {error!s:.200}. A branch on a value must be a torch.where."
        ) from error
    x, u = casadi.SX.sym("x", states), casadi.SX.sym("u", inputs)
    symbols = [np.empty((1, size), object) for size in (states, inputs)]
    for array, vector in zip(symbols, (x, u), strict=True):
        for i in range(array.size):
            array[0, i] = vector[i]
    results = [casadi.vertcat(*_as_objects(value).flat) for value in _Replay(graph, casadi).run(*symbols)]
    return casadi.Function("step", [x, u], results, ["x", "u"], ["x_next", "y"])
