"""Stock Lamb has no CPU kernel and LARS none at all, so torch's Adam and SGD are rescaled."""

import ms_optim
from tests import support
from tests.table.first_order import BAD_BETAS
from tests.table.row import Peer, Row, on_gpu, stock

AS_STOCK = {"max_trust_ratio": 10, "eps_in_norm_root": True}


def lamb_from_adam(learning_rate, weight_decay):
    def weights(steps, shapes):
        import torch

        current = [torch.tensor(array).double() for array in support.random_arrays(shapes)]
        moves = [torch.zeros_like(weight) for weight in current]
        adam = torch.optim.Adam(moves, lr=1, eps=1e-6)
        for step in range(steps):
            for move, gradient in zip(moves, support.gradient_arrays(step, shapes)):
                move.zero_().grad = torch.tensor(gradient).double()
            adam.step()
            for weight, move in zip(current, moves):
                update = weight_decay * weight - move
                weight -= learning_rate * weight.norm() / update.norm() * update
        return [weight.numpy() for weight in current]

    return Peer({"learning_rate": learning_rate, "weight_decay": weight_decay}, weights)


def lars_from_sgd(use_clip):
    def weights(steps, shapes):
        import torch

        def rescale(optimizer, *_):
            for weight in optimizer.param_groups[0]["params"]:
                size, gradient = weight.data.norm(), weight.grad
                trust = 0.1 * size / (gradient.norm() + 0.01 * size + 1e-5)
                trust = min(trust / 0.1, 1) if use_clip else trust
                weight.grad = trust * (gradient + 0.01 * weight.data)

        def build(params):
            sgd = torch.optim.SGD(params, lr=0.1, momentum=0.5)
            sgd.register_step_pre_hook(rescale)
            return sgd

        return support.run_torch(build, steps, shapes)[0]

    return Peer({"learning_rate": 0.1, "weight_decay": 0.01, "use_clip": use_clip}, weights)


def lars(params, coefficient=0.1, use_clip=False, **settings):
    inner = ms_optim.Momentum(params, momentum=0.5, **settings)
    return ms_optim.LARS(inner, coefficient=coefficient, use_clip=use_clip)


ROWS = [
    Row(
        "Lamb",
        {"learning_rate": 0.05},
        [
            lamb_from_adam(0.01, 0.1),
            lamb_from_adam(0.05, 0.0),
            *on_gpu(
                stock("Lamb", AS_STOCK, learning_rate=0.01, eps=1e-2, weight_decay=0.1),
                stock("Lamb", AS_STOCK, learning_rate=0.01, eps=30.0),  # The ratio exceeds 10.
            ),
        ],
        [*BAD_BETAS, ("exclude_from_weight_decay", ["(bias"]), ("max_trust_ratio", 0)],
    ),
    Row(
        "LARS",
        {"learning_rate": 0.2},
        [lars_from_sgd(False), lars_from_sgd(True)],
        [("coefficient", 0)],
        make=lars,
    ),
]
