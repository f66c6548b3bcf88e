"""The calls of mindyolo's train.py, around a tiny network."""

import common
import mindspore as ms
from mindspore import nn, ops
from mindyolo.optim import create_group_param, create_optimizer
from mindyolo.utils import logger
from mindyolo.utils.train_step_factory import create_train_step_fn, get_gradreducer, get_loss_scaler
from mindyolo.utils.trainer_factory import create_trainer

CASES = {
    "warm_up": {"optimizer": "momentum", "momenta": [0.5, 0.6, 0.7, 0.8]},
    "accumulating": {"optimizer": "sgd", "nesterov": True, "accumulate": 2},
}
RECIPE = {
    "group_param": "yolov8",
    "gp_weight_decay": 0.01,
    "start_factor": 1.0,
    "end_factor": 0.1,
    "lr_init": 0.02,
    "warmup_bias_lr": 0.05,
    "warmup_epochs": 1,
    "min_warmup_step": 2,
    "epochs": 3,
    "steps_per_epoch": common.STEPS,
    "total_batch_size": 64,
}


class Loss(nn.Cell):
    def construct(self, predictions, labels, images):
        loss = ops.cross_entropy(predictions, labels)
        return loss, ops.stop_gradient(loss).reshape((1,))


def assign_momentum(optimizer, name, value):
    """A compiled stock step ignores a `momentum` that is set, but not one that is assigned."""
    if name == "momentum" and name in optimizer.parameters_dict():
        ops.assign(optimizer.momentum, value)
    else:
        nn.Cell.__setattr__(optimizer, name, value)


def train(folder, earlier, momenta=None, accumulate=1, **settings):
    network, loss = common.Network().set_train(), Loss()
    if earlier:
        ms.load_param_into_net(network, ms.load_checkpoint(str(earlier / "weights/tiny-1_4.ckpt")))
    groups = create_group_param(network.trainable_params(), accumulate=accumulate, **RECIPE)
    path = str(earlier / "weights/optim_tiny.ckpt") if earlier else ""
    optimizer = create_optimizer(groups, lr=0.02, checkpoint_path=path, **settings)
    scaler, reducer = get_loss_scaler("static", 16), get_gradreducer(False, optimizer.parameters)
    is_jitted = ms.get_context("mode") == ms.GRAPH_MODE
    step = create_train_step_fn(
        "detect", network, loss, optimizer, 1.0, scaler, reducer, ms_jit=is_jitted
    )
    trainer = create_trainer(
        "tiny",
        step,
        scaler,
        network,
        loss,
        None,
        optimizer,
        common.batches(),
        common.STEPS,
        [],
        reducer,
        False,
        None,
    )
    trainer.train(
        1,
        True,
        common.STEPS + 1,
        momenta,
        accumulate,
        loss_item_name=["loss"],
        save_dir=str(folder),
    )
    return network, optimizer


if __name__ == "__main__":
    if nn.Momentum.__module__.startswith("mindspore"):
        nn.Momentum.__setattr__ = assign_momentum
    common.main(train, CASES, logger.get_logger())
