"""A batch of plans and its gradient, beside mpc.pytorch."""

import warnings
from collections.abc import Callable

import torch
from mpc import mpc as peer
from mpc import util
from torch import Tensor, nn

import torchznn as tz
from benchmarks.common import best_time, report, setup
from benchmarks.control import learned_orbit, orbit_start

# Its own version indexes by bytes, which torch no longer takes, so its backward pass would fail.
util.bdiag = torch.diag_embed

HORIZON = 20
MOVE_WEIGHT = 1e-3
BOUNDS = 0.6, 5.2
#: The peer stops when a step is shorter than this, which gives about the cost that our default tolerance does.
PEER_STEP = 0.05

#: From the starts (B, 4) and the output weights (4,) to the inputs (H, B, 1) and the outputs (H, B, 4).
Planner = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Network(nn.Module):
    """The model with exact Jacobians. Its last state is the last input, so that the cost can weigh the moves."""

    def __init__(self, model: tz.ETUNI) -> None:
        super().__init__()
        self.W, self.b, self.V, self.A, self.c = model.folded()

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        z = torch.cat([x[:, :-1], u], 1)
        return torch.cat([(z @ self.W.T + self.b).tanh() @ self.V.T + z @ self.A.T + self.c, u], 1)

    def grad_input(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        slopes = 1 - (torch.cat([x[:, :-1], u], 1) @ self.W.T + self.b).tanh().square()
        J = self.A + (slopes @ (self.V.T[:, :, None] * self.W[:, None]).flatten(1)).unflatten(1, self.A.shape)
        return nn.functional.pad(J[..., :-1], (0, 1, 0, 1)), nn.functional.pad(J[..., -1:], (0, 0, 0, 1), value=1.0)


def ours(model: tz.ETUNI, reference: Tensor, guess: Tensor, tolerance: float = 1e-4) -> Planner:
    def plan(starts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        mpc = tz.PredictiveController(model, HORIZON, weights, MOVE_WEIGHT, bounds=BOUNDS, tolerance=tolerance)
        mpc.silence()
        result = mpc.step(starts, reference[:, None], guess[0], guess=guess)
        return result.u, result.y

    return plan


def theirs(model: tz.ETUNI, reference: Tensor, guess: Tensor) -> Planner:
    network = Network(model)

    def plan(starts: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        size = len(starts)
        move = MOVE_WEIGHT * starts.new_tensor([[1.0, -1.0], [-1.0, 1.0]])
        C = torch.block_diag(weights.diag(), move).expand(HORIZON + 1, size, -1, -1)
        c = nn.functional.pad(-weights * reference, (0, 2, 1, 0))[:, None].expand(-1, size, -1)
        solver = peer.MPC(
            5,
            1,
            HORIZON + 1,
            *BOUNDS,
            u_init=torch.cat([guess, guess[-1:]]),
            lqr_iter=50,
            eps=PEER_STEP,
            best_cost_eps=0.0,
            exit_unconverged=False,
            detach_unconverged=False,
            verbose=-1,
        )
        x, u, _ = solver(torch.cat([starts, guess[:1].expand(size, 1)], 1), peer.QuadCost(C, c), network)
        return u[:-1], x[1:, :, :-1]

    return plan


def compared(size: int) -> list[object]:
    model, flight = learned_orbit(0.1)
    reference, guess = flight.y[1 : HORIZON + 1], flight.u[:HORIZON].clamp(*BOUNDS)
    starts, weights = orbit_start(torch.linspace(0.001, 0.01, size)), torch.tensor([1e-3, 1, 1, 1]).double()

    def gradient(planner: Planner) -> Tensor:
        """Of the first inputs, by the starts; that by the weights is taken along."""
        leaves = starts.clone().requires_grad_(), weights.clone().requires_grad_()
        return torch.autograd.grad(planner(*leaves)[0].sum(), leaves)[0][:, 1]

    def cost(planner: Planner) -> Tensor:
        u, y = (x.detach() for x in planner(starts, weights))
        moves = u.diff(dim=0, prepend=guess[:1].expand(1, size, 1))
        return (weights * (y - reference[:, None]).square()).sum((0, 2)) + MOVE_WEIGHT * moves.square().sum((0, 2))

    exact, shift = ours(model, reference, guess, 1e-12), starts.new_tensor([0, 1e-6, 0, 0])
    differences = (exact(starts + shift, weights)[0] - exact(starts - shift, weights)[0]).sum((0, 2)) / 2e-6
    planners = ours(model, reference, guess), theirs(model, reference, guess)
    row: list[object] = [size]
    for work in (lambda planner: planner(starts, weights), gradient):
        times = [1e3 * best_time(lambda work=work, planner=planner: work(planner), 4) for planner in planners]
        row += [*times, f"{times[1] / times[0]:.1f}x"]
    errors = [(gradient(planner) / differences - 1).abs().median().item() for planner in planners]
    return [*row, *errors, " to ".join(f"{x:+.3%}" for x in (cost(planners[0]) / cost(planners[1]) - 1).aminmax())]


def main() -> None:
    setup(__doc__)
    warnings.filterwarnings("ignore", module="mpc")
    header = ["plants", "torchznn", "mpc.pytorch", "speed-up", "with gradient", "mpc.pytorch", "speed-up"]
    header += ["our gradient's error", "its error", "our excess cost"]
    report(f"First plans at horizon {HORIZON}, in ms", header, [compared(size) for size in (1, 32, 256)])


if __name__ == "__main__":
    main()
