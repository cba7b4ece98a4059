"""Averaging the increments of several fits in one wide network."""

import copy
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchznn.learning.models.base import NeuralIntegrator
from torchznn.learning.models.regressors import MLP
from torchznn.learning.training.optimizers import assign


@torch.no_grad()
def merged(model: NeuralIntegrator, members: Sequence[Tensor]) -> NeuralIntegrator:
    """A copy of the model whose network is the mean of the networks with these flat weights."""
    result = copy.deepcopy(model)
    network = result.network
    if len(members) == 1:
        assign(network.weights(), members[0])
        return result
    assert isinstance(network, MLP)
    parts = []
    for member in members:
        assign(network.weights(), member)
        parts.append([weight.clone() for weight in network.weights()])
    linear, W, V = zip(*parts, strict=True)
    network.linear.copy_(torch.stack(linear).mean(0))
    network.layers = torch.nn.ParameterList([torch.cat(W), torch.cat(V, 1) / len(members)])
    result.settings["hidden"] = [len(network.layers[0])]
    return result


def sound(
    model: NeuralIntegrator, members: list[Tensor], scores: list[float], score: Callable[[NeuralIntegrator], float]
) -> list[Tensor]:
    """The members within twice the median score or, if their mean is not, the best one alone."""
    bound = 2 * statistics.median_low(scores)
    kept = [member for member, own in zip(members, scores, strict=True) if own <= bound]
    return kept if len(kept) == 1 or score(merged(model, kept)) <= bound else [members[scores.index(min(scores))]]
