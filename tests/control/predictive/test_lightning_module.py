"""Tuning a controller under a Trainer."""

import pytest
import torch
from lightning import Trainer

import torchznn as tz
from tests.control.predictive.plants import Linear, ones, randn, tensor
from torchznn.control.predictive import ControlModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

CART = Linear(tensor([[1.0, 0.2], [0.0, 1.0]]), tensor([[0.02], [0.2]]))


def trainer(epochs):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(max_epochs=epochs, accelerator="cpu", logger=False, **quiet)


def cost_of(run):
    moves = run.u.diff(dim=0, prepend=0 * run.u[:1])
    return (run.y[1:, :, 0].square() + 0.1 * moves[..., 0].square()).mean().item() / 2


def test_a_short_horizon_learns_weights_that_lower_the_closed_loop_cost():
    mpc, starts, reference = tz.PredictiveController(CART, 3, [1, 0], 0.1), randn(6, 2), 0 * ones(16, 2)
    others = randn(6, 2)
    before = [cost_of(tz.closed_loop(CART, mpc, y0, reference)) for y0 in (starts, others)]
    module, fit = ControlModule(CART, mpc, starts, reference, validation={"y0": others}), trainer(8)
    assert module()[0].item() == pytest.approx(before[0])
    fit.fit(module)
    after = [cost_of(tz.closed_loop(CART, mpc, y0, reference)) for y0 in (starts, others)]
    assert after[0] < 0.7 * before[0] and after[1] < 0.7 * before[1] and mpc.output_weight[1] == 0
    assert cost_of(module.run) == pytest.approx(after[0]) == module.best_cost.item()
    assert {"train/cost", "validation/cost", "terminal_weight/0"} <= fit.callback_metrics.keys()


def test_a_checkpoint_resumes_and_the_model_is_left_alone():
    def tuned(*fits):
        model = tz.ETUNI(1, 1, 0.2, 2)
        module = ControlModule(model, tz.PredictiveController(model, 3), [0.0], ones(4, 1), cost=lambda run: run.error)
        (fit := trainer(fits[0])).fit(module, ckpt_path=fits[1], weights_only=True)
        fit.save_checkpoint("last.ckpt")
        assert all(x.requires_grad and x.grad is None for x in model.parameters())
        return module.weights()

    tuned(2, None)
    torch.testing.assert_close(tuned(4, "last.ckpt"), tuned(4, None))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tune": ["bounds"]}, "tune must be one of"), ({"tune": "input_weight"}, "not zero"), ({"nois": 0}, "no nois")],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(tz.InputError, match=message):
        ControlModule(CART, tz.PredictiveController(CART, 3), [1.0, 0.0], ones(4, 2), **options)
