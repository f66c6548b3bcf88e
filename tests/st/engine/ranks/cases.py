"""What the ranks run. In a single process, the same functions give the values to expect."""

import errno
import os
import signal
from pathlib import Path
from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import communication, nn

import ms_optim
from ms_optim.checkpoints import shard_files
from ms_optim.engine.ranks import messages
from tests import support
from tests.table import ROWS

BATCH, STEPS, WORDS, WIDTH = 12, 6, 90, 16
SETTINGS = {
    "ASGD": {"learning_rate": 0.1, "t0": 2},
    "AdamW": {"learning_rate": 0.01, "clip_norm": 0.5},
    "Lamb": {"learning_rate": 0.02, "weight_decay": 0.01},
    "Muon": {"learning_rate": 0.02},
}
# One large tensor, two of one shape, and some too small to split.
SHAPES = ((130, 70), (12, 12), (12,), (12, 12), (), (5, 7))


def place():
    """This rank, and how many there are."""
    if communication.GlobalComm.INITED:
        return communication.get_rank(), communication.get_group_size()
    return 0, 1


def failure_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "nothing failed"


class Network(nn.Cell):
    """An embedding holds most of its elements."""

    def __init__(self, seed=0):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.SequentialCell(
            nn.Dense(WIDTH, WIDTH), nn.Tanh(), nn.Dense(WIDTH, WIDTH), nn.Tanh(), nn.Dense(WIDTH, 3)
        )
        weights = self.trainable_params()
        for weight, array in zip(weights, support.random_arrays([w.shape for w in weights], seed)):
            weight.set_data(support.tensor(0.3 * array))

    def construct(self, words):
        return self.layers(self.embedding(words).sum(1))


def batches(poisoned_step):
    """This rank's part of each batch. Only the last rank's part is poisoned."""
    generator = np.random.default_rng(1)
    words = generator.integers(WORDS, size=(STEPS, BATCH, 8), dtype=np.int32)
    targets = generator.normal(size=(STEPS, BATCH, 3)).astype(np.float32)
    if poisoned_step is not None:
        targets[poisoned_step, -1, 0] = np.inf
    rank, ranks = place()
    own = tuple(np.split(column, ranks, axis=1)[rank].copy() for column in (words, targets))
    return ms.dataset.NumpySlicesDataset(own, ["words", "targets"], shuffle=False)


def outcome(optimizer):
    return {"weights": support.values(optimizer.parameters), "state": support.state_of(optimizer)}


def train(name, mode, backend, shard=True, poisoned_step=None, broadcast=False, **options):
    """With `Model`; a poisoned run goes through `TrainStep` with a dynamic loss scale."""
    ms.set_context(mode=support.MODES[mode])
    if broadcast and place()[1] > 1:
        ms.set_auto_parallel_context(parameter_broadcast=True)
    network = Network(seed=place()[0] if broadcast else 0)
    if poisoned_step is not None:
        options["loss_scale"] = ms_optim.DynamicLossScale(1024)
    optimizer = getattr(ms_optim, name)(
        network.trainable_params(), **SETTINGS[name], backend=backend, shard=shard, **options
    )
    if poisoned_step is None:
        model = ms.Model(network, nn.MSELoss(), optimizer)
    else:
        model = ms.Model(ms_optim.TrainStep(network, optimizer, nn.MSELoss()))
    model.train(1, batches(poisoned_step))
    result = outcome(optimizer)
    if "clip_norm" in SETTINGS[name]:
        result["norm"] = float(optimizer.grad_norm.asnumpy())
    return result


def train_by_hand(name, backend):
    """A loop compiled by `jit`, which reads a weight before and after the step."""
    network = Network()
    optimizer = getattr(ms_optim, name)(
        network.trainable_params(), **SETTINGS[name], backend=backend, shard=True
    )
    loss = nn.WithLossCell(network, nn.MSELoss())
    differentiate = ms.value_and_grad(loss, None, optimizer.parameters)
    reduce = nn.DistributedGradReducer(optimizer.parameters) if place()[1] > 1 else nn.Identity()
    table = network.embedding.embedding_table

    @ms.jit
    def advance(words, targets):
        before = table * 2
        _, gradients = differentiate(words, targets)
        optimizer(reduce(gradients))
        return before, table * 2

    for words, targets in batches(None).create_tuple_iterator(num_epochs=1):
        seen = support.values(advance(words, targets))
    result = outcome(optimizer)
    return {**result, "weights": result["weights"] + seen}


class Attention(Network):
    def __init__(self):
        super().__init__()
        self.clip = ms_optim.QKClip(self.layers[0], self.layers[2], heads=2, threshold=0.5)

    def construct(self, words):
        x = self.embedding(words).sum(1)
        logits = (self.layers[0](x) * self.layers[2](x)).reshape(-1, 2, WIDTH // 2).sum(2)
        return self.layers(x) + self.clip(logits).mean(1, True)


def clip_logits(mode, shard):
    """Each rank sees other logits."""
    ms.set_context(mode=support.MODES[mode])
    network = Attention()
    optimizer = ms_optim.SGD(network.trainable_params(), 0.01, qk_clip=network, shard=shard)
    ms.Model(ms_optim.TrainStep(network, optimizer, nn.MSELoss())).train(1, batches(None))
    return outcome(optimizer)


def build(name, dtypes=("float32",), shapes=SHAPES, seed=0, shard=True, **options):
    weights = [
        support.parameter(array, f"layer{i}.weight", getattr(ms, dtypes[i % len(dtypes)]))
        for i, array in enumerate(support.random_arrays(shapes, seed))
    ]
    [row] = [row for row in ROWS if row.name == name]
    return row.build(weights, shard=shard, **options)


def step(name, mode="pynative", steps=5, largest_message=messages.LARGEST_MESSAGE, **arguments):
    """Seeded gradients, the same on all ranks; one of them is missing from the second step."""
    ms.set_context(mode=support.MODES[mode])
    with mock.patch.object(messages, "LARGEST_MESSAGE", largest_message):
        optimizer = build(name, **arguments)
        advance, shapes = support.stepper(optimizer), [w.shape for w in optimizer.parameters]
        for number in range(steps):
            gradients = support.gradient_arrays(number, shapes)
            advance([None, *gradients[1:]] if number == 1 else gradients)
        result = outcome(optimizer)
        if "ema" in arguments:
            with optimizer.averaged():
                result["averaged"] = support.values(optimizer.parameters)
            result["afterwards"] = support.values(optimizer.parameters)
    return result


def guarded(name, mode, backend):
    """Its last update is a spike, and one before that has NaNs."""
    ms.set_context(mode=support.MODES[mode])
    optimizer = build(name, backend=backend, statistics=True, skip_spikes=True, zclip=True)
    advance = support.stepper(optimizer)
    for number in range(67):
        gradients = support.gradient_arrays(number, SHAPES)
        gradients[0][::50, 0] *= np.nan if number == 5 else 1
        gradients[3] *= 1000 if number == 66 else 1
        advance(gradients)
    history = optimizer.statistics_history()
    return {
        **outcome(optimizer),
        "statistics": [list(each.statistics.values()) for each in history],
        "skips": [(each.step, each.outcome) for each in history if each.outcome != "applied"],
        "culprits": optimizer.culprits(),
    }


def step_as_on_a_device():
    """Outside a graph, ranks on CPU gather in place. This takes the other devices' route."""
    optimizer = build("AdamW", accumulate=2)
    optimizer._engine.step.inner.__dict__["_on_cpu"] = False
    support.run(optimizer, 5)
    return outcome(optimizer)


def grow():
    optimizer = build("AdamW")
    support.run(optimizer, 2)
    [late] = support.random_arrays([(40, 30)], seed=5)
    optimizer.add_param_group({"params": [support.parameter(late, "late")], "lr": 0.02})
    support.run(optimizer, 3, first=2)
    return outcome(optimizer)


def state_bytes(name, **arguments):
    """Of the buffers that hold the state, for a small transformer with a large vocabulary."""
    block = [(64, 64)] * 4 + [(256, 64), (64, 256), (256,), (64,), (64,)]
    if name == "Muon":
        [embedding, *others] = support.parameters([(8000, 64), *block * 4])
        groups = [{"params": others}, {"params": [embedding], "rule": ms_optim.AdamW}]
        optimizer = ms_optim.Muon(groups, shard=True)
    else:
        optimizer = build(name, shapes=[(8000, 64), *block * 4], **arguments)
    return sum(buffer.nbytes for buffer in optimizer._engine.backend.layout.buffers)


def save(folder, name, **arguments):
    """Three steps, saved in both ways. The shards are saved after two steps as well."""
    optimizer = build(name, **arguments)
    support.run(optimizer, 2)
    ms_optim.save_shards(folder, optimizer)
    support.run(optimizer, 1, first=2)
    ms_optim.save_shards(folder, optimizer)
    whole = {**{each.name: each for each in optimizer.parameters}, **optimizer.state_dict()}
    if place()[0] == 0:
        ms.save_checkpoint(whole, f"{folder}.ckpt")
    return outcome(optimizer)


def resume(folder, name, route="shards", **arguments):
    optimizer = build(name, seed=9, **arguments)
    if route == "shards":
        left = ms_optim.load_shards(folder, optimizer)
    else:
        left = ms.load_param_into_net(optimizer, ms.load_checkpoint(f"{folder}.ckpt"))
    loaded = outcome(optimizer)
    support.run(optimizer, 3, first=3)
    return {"left": left, "loaded": loaded, **outcome(optimizer)}


def signals_held(name, **arguments):
    optimizer = build(name, **arguments)
    support.run(optimizer, 6)
    return outcome(optimizer)


def refusals(folder):
    rank, path = place()[0], str(Path(folder) / "partial.ckpt")
    network = Network()
    optimizer = ms_optim.ASGD(network.trainable_params(), shard=True)
    cell = ms_optim.TrainStep(network, optimizer, nn.MSELoss())
    found = {
        "cell": failure_of(ms.save_checkpoint, cell, path),
        "parameters": failure_of(ms.save_checkpoint, optimizer.parameters_dict(), path),
        "enclosing": failure_of(cell.state_dict),
        "attribute": failure_of(getattr, optimizer, "ax"),
        "written": Path(path).exists(),
        "explained": optimizer.explain(),
        "unlike": failure_of(build, "AdamW", shapes=[(3 + rank,)]),
    }
    optimizer.global_step = rank
    found["out of step"] = failure_of(ms_optim.save_shards, folder, optimizer)
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.STAND_ALONE)
    found["unreduced"] = failure_of(ms_optim.TrainStep, network, optimizer, nn.MSELoss())
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.SEMI_AUTO_PARALLEL)
    found["split weights"] = failure_of(build, "AdamW")
    return found


def _interrupting(action):
    """Makes the last rank do `action` when it has written part of its shard."""
    write_shard = shard_files._write_shard

    def interrupted(path, parts):
        def first_then_action():
            yield next(iter(parts))
            action()

        write_shard(path, first_then_action() if place()[0] == place()[1] - 1 else parts)

    return mock.patch.object(shard_files, "_write_shard", interrupted)


def failed_save_and_load(folder):
    """The last rank finds its disk full, and later a flipped bit in its shard."""
    optimizer = build("AdamW")
    support.run(optimizer, 1)
    ms_optim.save_shards(folder, optimizer)
    good = outcome(optimizer)
    support.run(optimizer, 1, first=1)
    with _interrupting(mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))):
        found = {"save": failure_of(ms_optim.save_shards, folder, optimizer)}
    ms_optim.load_shards(folder, optimizer)
    found.update(good=good, recovered=outcome(optimizer))

    ms_optim.save_shards(folder, optimizer)
    rank, ranks = place()
    if rank == ranks - 1:
        [path] = Path(folder).glob(f"*/rank-{rank}-*")
        content = bytearray(path.read_bytes())
        content[len(content) // 4] ^= 1
        path.write_bytes(content)
    support.run(optimizer, 1, first=1)
    found["before"] = outcome(optimizer)
    found["load"] = failure_of(ms_optim.load_shards, folder, optimizer)
    return {**found, "after": outcome(optimizer)}


def killed_while_saving(folder, name, **arguments):
    optimizer = build(name, **arguments)
    with _interrupting(lambda: os.kill(os.getpid(), signal.SIGKILL)):
        ms_optim.save_shards(folder, optimizer)
