"""Ways in which two ranks can differ. Each function returns, or raises what its rank is told."""

import time
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import nn

import ms_optim
from ms_optim import schedules
from ms_optim.checkpoints import shard_files
from ms_optim.engine.ranks import job
from tests import support
from tests.st.engine.ranks import cases
from tests.st.engine.ranks.cases import failure_of, place
from tests.st.engine.ranks.exchanges import Run

EXPECTED = {}  # By a fault's name, the words that each rank's error must have.


def raises(words):
    def register(function):
        EXPECTED[function.__name__] = words
        return function

    return register


def attempt(name, folder, shard):
    own = Path(folder, f"{name}-{shard}")
    return failure_of(globals()[name], own, place()[0], shard)


def _no_mode():
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.STAND_ALONE)


@raises("the weights of 'embedding.embedding_table'")
def start_weights(folder, rank, shard):
    Run(seed=rank, shard=shard).train(1)


@raises("the weights of 'embedding.embedding_table'")
def start_weights_with_only_a_reducer(folder, rank, shard):
    _no_mode()
    Run(seed=rank, shard=shard).train_by_hand(1)


@raises("the weights of 'layers.0.weight'")
def one_element_of_an_untrained_layer(folder, rank, shard):
    network = cases.Network()
    frozen = network.layers[0].weight
    frozen.requires_grad = False
    frozen.asnumpy()[0, 0] = rank
    optimizer = ms_optim.AdamW(network.trainable_params(), shard=shard)
    ms_optim.TrainStep(network, optimizer, nn.MSELoss())(*Run().batch())


@raises("the weights of 'layers.4.bias'")
def weights_loaded_on_one(folder, rank, shard):
    run = Run(shard=shard).train(1)
    if rank == 0:
        run.network.layers[4].bias.set_data(support.tensor([1, 2, 3]))
    run.train(1)


@raises("their rates or other settings")
def other_rate(folder, rank, shard):
    Run(shard=shard, learning_rate=[0.01, 0.1][rank])


@raises("their rates or other settings")
def other_schedule(folder, rank, shard):
    Run(shard=shard, learning_rate=schedules.Schedule(lambda F, t: 1 / (9 + t * (1 + rank))))


@raises("their rates or other settings")
def other_decay(folder, rank, shard):
    Run(shard=shard, weight_decay=0.1 * rank)


@raises("their rules or groups")
def other_rule(folder, rank, shard):
    Run(["AdamW", "Lion"][rank], shard=shard)


@raises("differ in accumulate")
def other_accumulate(folder, rank, shard):
    Run(shard=shard, accumulate=2 + rank)


@raises("differ in clip_norm")
def other_limit(folder, rank, shard):
    Run(shard=shard, clip_norm=1.0 + rank)


@raises("differ in shard")
def shard_on_one(folder, rank, shard):
    Run(shard=rank == shard)


@raises("names, shapes, dtypes or order")
def other_order(folder, rank, shard):
    Run(shard=shard, order=[1, -1][rank])


@raises("same parameters")
def other_order_with_only_a_reducer(folder, rank, shard):
    _no_mode()
    Run(shard=shard, order=[1, -1][rank]).train_by_hand(1)


@raises("their rates or loss scales")
def rate_set_on_one(folder, rank, shard):
    run = Run(shard=shard).train(2)
    if rank == 0:
        run.optimizer.learning_rate = 0.1
    run.train(1)


@raises("their rates or loss scales")
def rate_scale_set_on_one_in_a_graph(folder, rank, shard):
    ms.set_context(mode=ms.GRAPH_MODE)
    optimizer = cases.build("AdamW", shard=shard)
    step = support.stepper(optimizer)
    step(support.gradient_arrays(0, cases.SHAPES))
    optimizer.rate_scale = 1 + rank
    step(support.gradient_arrays(1, cases.SHAPES))


@raises("their frozen parameters")
def frozen_on_one(folder, rank, shard):
    run = Run(shard=shard).train_by_hand(1)
    run.network.layers[0].weight.requires_grad = rank == 0
    run.train_by_hand(1)


@raises("the gradient of 'embedding.embedding_table'")
def no_reducer(folder, rank, shard):
    Run(shard=shard).train_by_hand(1, reduce=tuple)


@raises("what they loaded")
def resume_on_one(folder, rank, shard):
    state, run = Run(shard=shard).train(3).optimizer.state_dict(), Run(shard=shard)
    if rank == 0:
        run.optimizer.load_state_dict(state)
    run.train(1)


@raises("what they loaded")
def checkpoints_of_two_runs(folder, rank, shard):
    states = [Run(seed=seed, shard=shard).train(1).optimizer.state_dict() for seed in (0, 1)]
    run = Run(shard=shard)
    ms.load_param_into_net(run.optimizer, states[rank])
    run.train(1)


@raises("the same save")
def stale_copy(folder, rank, shard):
    """Another run's save of the same step and number."""
    for seed in (0, 1):
        run = Run(seed=seed, shard=shard).train(1)
        ms_optim.save_shards(folder / f"{seed}", run.optimizer)
    before = support.values(run.optimizer.parameters)
    try:
        ms_optim.load_shards(folder / f"{rank}", run.optimizer)
    finally:
        support.assert_same(support.values(run.optimizer.parameters), before)


@raises("no complete checkpoint")
def missing_copy(folder, rank, shard):
    run = Run(shard=shard)
    ms_optim.save_shards(folder / "0", run.optimizer)
    ms_optim.load_shards(folder / f"{rank}", run.optimizer)


@raises("rank 0 is calling save_shards(), but rank 1 is")
def save_alone(folder, rank, shard):
    run = Run(shard=shard).train(1)
    if rank == 0:
        ms_optim.save_shards(folder, run.optimizer)
    run.train(1)


@raises("rank 0 is loading shards, but rank 1 is reducing gradients")
def load_alone_beside_an_own_loop(folder, rank, shard):
    run = Run(shard=shard)
    ms_optim.save_shards(folder, run.optimizer)
    if rank == 0:
        ms_optim.load_shards(folder, run.optimizer)
    run.train_by_hand(1)


@raises("rank 0 is building an optimizer, but rank 1 is")
def group_added_on_one(folder, rank, shard):
    run = Run(shard=shard).train(1)
    if rank == 0:
        run.optimizer.add_param_group({"params": [support.parameter([1.0], "late")]})
    run.train(1)


def no_mode():
    """Sharded: under `Model`, under MindSpore's step with a loss scale, and in a user's graph."""
    _no_mode()
    run = Run(shard=True)
    whole = nn.WithLossCell(run.network, run.loss)
    found = [
        failure_of(ms.Model, run.network, run.loss, run.optimizer),
        failure_of(nn.TrainOneStepWithLossScaleCell, whole, run.optimizer, ms.Tensor(8.0)),
    ]
    ms.set_context(mode=ms.GRAPH_MODE)
    return [*found, failure_of(support.run, run.optimizer, 1)]


def harmless(folder):
    """What ranks may do differently: drift a little, choose a backend, monitor, and train alone."""
    rank = place()[0]
    run = Run(backend=support.BACKENDS[rank], statistics=rank == 0).train(1)
    run.network.layers[0].weight.asnumpy()[...] *= 1 + 1e-4 * rank
    run.train(1)
    if rank == 0:
        ms.save_checkpoint(run.optimizer.state_dict(), f"{folder}/alone.ckpt")
    _no_mode()
    Run(seed=rank, learning_rate=0.01 * (1 + rank)).train(1 + rank)
    return run.optimizer.global_step.asnumpy().item()


def slow_rank(folder, seconds):
    """Rank 0 has a slow disk, and outlasts the limit that MindSpore would have set."""
    run, write = Run(shard=True).train(1), shard_files._write_shard

    def slowly(path, parts):
        time.sleep(seconds * (place()[0] == 0))
        write(path, parts)

    with mock.patch.object(shard_files, "_write_shard", slowly):
        ms_optim.save_shards(folder, run.optimizer)
    resumed = Run(seed=1, shard=True)
    ms_optim.load_shards(folder, resumed.optimizer)
    return run.outcome(), resumed.outcome()


def share_of_a_save(folder):
    ms_optim.save_shards(folder, cases.build("AdamW", shapes=[(500, 300), (200, 100)]))
    return [path.stat().st_size for path in sorted(Path(folder).glob("*/*.zip"))]


def layer():
    ranks = job.ranks_of_job()
    own, task = ranks.own, "trying the layer"
    parts = [np.full((own + rank, 1), 10 * own + rank, np.uint8) for rank in range(ranks.count)]
    found = {
        "objects": ranks.gather_objects(task, "x" * 2000 * own),
        "unequal": ranks.gather_unequal(task, np.full((own, 2), own, np.float16)),
        "numbers": (ranks.sum(task, own + 0.5), ranks.max(task, [own, -own])),
        "all to all": ranks.all_to_all(task, parts),
        "broadcast": ranks.broadcast(np.full(3, own, np.int8), root=1),
    }
    # Rank 0 cannot take in the longer message, and rank 1 finds no roll call in the shorter.
    unlike = failure_of(ranks.barrier, task) if own else failure_of(ranks.gather, np.zeros(4, "f"))
    return {**found, "unlike": unlike}


def goes_on_alone(folder):
    """The last case of a launch: rank 1 ends its script, while rank 0 saves and then releases."""
    optimizer = cases.build("AdamW", shard=False)
    if place()[0] == 1:
        return None
    found = failure_of(ms_optim.save_shards, folder, optimizer)
    ms.communication.release()
    return found
