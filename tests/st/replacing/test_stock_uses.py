"""What scripts do with a stock class, beyond reading it: each gives the stock result."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.boost import OptimizerProcess

import ms_optim
from ms_optim import sparse
from ms_optim.replacing.classes import CLASSES
from tests import support
from tests.support import DEVICE, assert_close, near, numbers, parameter, run, tensor

INSTALLED = {cls.__name__: cls for cls in CLASSES}
faces = pytest.mark.parametrize("classes", [INSTALLED, vars(ms_optim)], ids=["installed", "own"])


def halved_rates(base):
    class Subclass(base):
        def get_lr(self):
            return super().get_lr() * 0.5

    return Subclass


def more_decay(base):
    class Subclass(base):
        def get_weight_decay(self):
            return super().get_weight_decay() * 3

    return Subclass


def clipping_hook(base):
    class Subclass(base):
        def scale_grad(self, gradients):
            return ops.clip_by_value(super().scale_grad(gradients), -0.1, 0.1)

    return Subclass


def other_flags(base):
    class Subclass(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.decay_flags = (True, False, True)
            self.moments = []
            self.moments += self.parameters.clone("moments", "ones")
            self.moments = ms.ParameterTuple(self.moments)

    return Subclass


def wrapping_construct(base):
    class Subclass(base):
        def construct(self, gradients):
            return super().construct(ops.clip_by_value(gradients, -0.5, 0.5))

    return Subclass


def own_construct(base):
    class Subclass(base):
        def update(self, rate, gradient, weight, moment):
            ops.assign(moment, self.momentum * moment + gradient)
            return ops.assign_sub(weight, rate * moment)

        def construct(self, gradients):
            gradients = self.decay_weight(self.flatten_gradients(gradients))
            gradients = self.scale_grad(self.gradients_centralization(gradients))
            rate = self.get_lr()
            if self._is_dynamic_lr_or_weight_decay():
                self.assignadd(self.global_step, self.global_step_increase_tensor)
            update = ops.partial(self.update, rate)
            return self.hyper_map_reverse(update, gradients, self._parameters, self.moments)

    return Subclass


@pytest.mark.parametrize(
    "subclass",
    [halved_rates, more_decay, clipping_hook, other_flags, wrapping_construct, own_construct],
)
@faces
def test_a_subclass_that_uses_the_hooks(subclass, classes, mode, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("MS_OPTIM_BACKEND", backend)

    def build(base):
        return subclass(base)(support.parameters(), [0.1, 0.2, 0.3, 0.4], 0.9, 0.1, loss_scale=4.0)

    first, second = build(classes["Momentum"]), build(classes["Momentum"])
    run(first, 2)
    ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    assert_close(run(second, 2, first=2), run(build(nn.Momentum), 4))


def test_a_subclass_keeps_the_stock_powers_and_names_of_its_own(mode, tmp_path):
    def build(base):
        class Subclass(base):
            def __init__(self):
                super().__init__([parameter([0])])
                self.clip_norm, self.backend = 0.5, "mine"

            def construct(self, gradients):
                self.beta1_power = self.beta1_power * self.beta1
                return ops.assign_add(self.parameters[0], gradients[0] * self.beta1_power)

        return Subclass()

    first, second = build(INSTALLED["Adam"]), build(INSTALLED["Adam"])
    run(first, 2)
    ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    assert_close(run(second, 1, first=2), run(build(nn.Adam), 3))
    assert (second.clip_norm, second.backend) == (0.5, "mine")


def test_a_setting_of_an_installed_class_can_be_assigned():
    def trained(cls):
        optimizer = cls(support.parameters())
        optimizer.beta1, optimizer.eps = ms.Tensor([0.5]), ms.Tensor([0.1])
        return run(optimizer, 2)

    assert_close(trained(INSTALLED["AdamWeightDecay"]), trained(nn.AdamWeightDecay))


@faces
def test_a_list_of_rates_is_a_parameter_to_update(classes, mode, backend):
    optimizer = classes["SGD"]([parameter([0])], [1.0, 2.0], backend=backend)
    step = support.stepper(optimizer)
    step([[1]])
    nn.ParameterUpdate(optimizer.parameters_dict()["learning_rate"])(tensor([5, 7]))
    step([[1]])
    assert numbers(optimizer.parameters) == -8
    cell = optimizer.learning_rate
    assert [float(cell(ms.Tensor([number], ms.int32))[0]) for number in (-1, 0, 9)] == [7, 5, 7]


def test_an_installed_class_loads_a_saved_list_as_the_stock_one_does(tmp_path):
    saved = support.through_a_file(nn.SGD([parameter([0])], [1.0, 2.0]), tmp_path)
    same, longer = (INSTALLED["SGD"]([parameter([0])], rates) for rates in ([3.0] * 2, [3.0] * 3))
    ms.load_param_into_net(same, saved)
    with pytest.warns(UserWarning, match="'learning_rate' has another length"):
        ms.load_param_into_net(longer, saved)
    assert [float(same.get_lr()), float(longer.get_lr())] == [1, 3]


def test_a_long_list_is_never_walked_in_python(monkeypatch):
    calls, number = [], ms_optim.arguments.Range.number
    monkeypatch.setattr(
        ms_optim.arguments.Range, "number", lambda *a: (calls.append(1), number(*a))[1]
    )
    optimizer = ms_optim.SGD([parameter([0])], list(np.linspace(1, 0, 10**6)))
    assert len(calls) < 50 and optimizer.get_lr() == 1


class Lookup(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = parameter(support.random_arrays([(5, 2)])[0], "table")
        self.gather = ops.EmbeddingLookup()

    def construct(self, ids):
        return (self.gather(self.table, ids, 0) ** 2).sum()


def trained_by_rows(build, batches):
    ms.set_context(mode=ms.GRAPH_MODE)
    network = Lookup()
    step = nn.TrainOneStepCell(network, build([network.table]))
    for ids in batches:
        step(ms.Tensor(ids, ms.int32))
    return support.values([network.table])


@pytest.mark.skipif(DEVICE != "CPU", reason="the stock sparse kernels are the CPU's")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Adam", {}),
        ("Adam", {"use_lazy": True}),
        ("LazyAdam", {"weight_decay": 0.1}),
        ("FTRL", {}),
        ("ProximalAdagrad", {"l2": 0.1}),
    ],
)
def test_row_tensors_in_a_graph(name, arguments, backend):
    def building(cls, **options):
        def build(params):
            optimizer = cls(params, learning_rate=0.1, **arguments, **options)
            optimizer.target = "CPU"
            return optimizer

        return build

    batches = [[0, 2], [2, 3], [3, 1]]
    ours = trained_by_rows(building(getattr(ms_optim, name), backend=backend), batches)
    assert_close(ours, trained_by_rows(building(getattr(nn, name)), batches))


def test_a_row_tensors_repeats_are_summed_and_other_rows_spared(backend):
    [start] = support.values([Lookup().table])
    [lazily] = trained_by_rows(
        lambda p: ms_optim.LazyAdam(p, 0.1, backend=backend), [[1, 2], [2, 2]]
    )
    [plainly] = trained_by_rows(lambda p: ms_optim.SGD(p, 0.1, backend=backend), [[2, 2]])
    assert np.abs(lazily - start)[[0, 1, 3]] == near([[0, 0], [0.1, 0.1], [0, 0]])
    assert plainly[2] == near(0.6 * start[2])
    optimizer = ms_optim.SGD([parameter([[0], [0]])], 1, backend=backend)
    rows = ms.RowTensor(ms.Tensor([1, 1], ms.int32), tensor([[1], [2]]), (2, 1))
    optimizer([rows])
    assert numbers(optimizer.parameters).tolist() == [0, -3]
    with pytest.raises(ValueError, match="cannot accumulate"):
        ms_optim.LazyAdam(optimizer.parameters, accumulate=2, backend=backend)([rows])


def test_use_lazy_trains_a_sparse_embedding():
    def trained(build):
        embedding = sparse.Embedding(3, 1, embedding_table=1)
        step = nn.TrainOneStepCell(embedding, build(embedding.trainable_params()))
        for row in (0, 1):
            step(ms.Tensor([row]))
        return support.values([embedding.embedding_table])

    support.assert_same(
        trained(lambda p: ms_optim.Adam(p, use_lazy=True)), trained(ms_optim.LazyAdam)
    )


def test_use_offload():
    ours = ms_optim.Adam(support.parameters(), use_offload=True)
    stock = nn.Adam(support.parameters(), use_offload=DEVICE == "CPU")
    assert ours._engine.request.options["offload"] == (DEVICE == "GPU")
    assert_close(run(ours, 3), run(stock, 3))


@faces
def test_boost_rebuilds_a_lars_that_runs(classes):
    def build():
        return classes["LARS"](classes["Momentum"](support.parameters(), 0.1, 0.9), coefficient=0.5)

    rebuilt = OptimizerProcess(build()).generate_new_optimizer()
    assert isinstance(rebuilt, nn.LARS) and isinstance(rebuilt, ms_optim.LARS)
    support.assert_same(run(rebuilt, 2), run(build(), 2))


def test_all_of_a_steps_parameters_can_be_cloned_and_assigned_back():
    """As mindcv does around an evaluation of its own average."""
    unbroken, optimizer = (INSTALLED["Adam"](support.parameters(), [0.1, 0.2]) for _ in "ab")
    held = ms.ParameterTuple(optimizer.get_parameters())
    swap = held.clone("swap", "zeros")
    for number in range(3):
        run(optimizer, 1, first=number)
        for targets, sources in ((swap, held), (held, swap)):
            ops.HyperMap()(ops.assign, targets, sources)
    support.assert_same(
        support.state_of(optimizer), (run(unbroken, 3), support.state_of(unbroken))[1]
    )


def test_gradients_by_either_keyword():
    optimizer = ms_optim.Adagrad([parameter([0])])
    optimizer(grads=(tensor([1]),)), optimizer(gradients=(tensor([1]),))
    assert optimizer.global_step == 2


def test_a_parameter_of_integers_is_left_alone(mode, backend):
    counts = ms.Parameter(ms.Tensor([4, 5]), "counts")
    with pytest.warns(UserWarning, match="'counts' is Int64, so no step will change it"):
        optimizer = ms_optim.SGD([counts, parameter([0])], 1, weight_decay=1, backend=backend)
    support.stepper(optimizer)([ms.Tensor([1, 1]), [1]])
    assert [each.tolist() for each in support.values(optimizer.parameters)] == [[4, 5], [-1]]


def two_groups(cls):
    weight = parameter([0])
    return cls([{"params": [weight]}, {"params": [weight]}])


def set_target(value):
    return lambda cls: setattr(cls([parameter([0])]), "target", value)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda cls: cls(None), ValueError),
        (two_groups, RuntimeError),
        (lambda cls: cls([parameter([0])], use_sparse=True), KeyError),
        (lambda cls: cls([parameter([0])], use_lazy=True, use_amsgrad=True), ValueError),
        (lambda cls: cls([parameter([0])]).get_lr_parameter("w"), TypeError),
        (lambda cls: cls([parameter([0])]).get_lr_parameter(parameter([0])), ValueError),
        (lambda cls: cls([parameter([0])], 1e-3, (0.9, 0.99)), TypeError),
        (lambda cls: cls([parameter([0])], 1e-3, [0.9, 0.999]), TypeError),
        (lambda cls: cls([parameter([0])], eps=(1e-30, 1e-3)), TypeError),
        (set_target(1), TypeError),
        (set_target("TPU"), ValueError),
    ],
)
def test_errors_are_of_the_stock_classes(call, error):
    for cls in (nn.Adam, ms_optim.Adam, INSTALLED["Adam"]):
        with pytest.raises(error):
            call(cls)


def test_wrong_gradients_are_a_runtime_error():
    with pytest.raises(RuntimeError, match="expected 1 gradients"):
        ms_optim.Adam([parameter([0])])(())


def test_parameters_cannot_be_swapped_for_slices():
    optimizer = INSTALLED["Adam"](support.parameters())
    optimizer._parameters = optimizer.parameters
    with pytest.raises(ValueError, match="shard=True"):
        optimizer.parameters = optimizer.parameters.clone("wrapper")


@support.gpu_only
def test_the_installed_lamb_is_the_stock_one():
    ours, stock = (cls(support.parameters(), 0.1, eps=0.1) for cls in (INSTALLED["Lamb"], nn.Lamb))
    assert_close(run(ours, 3), run(stock, 3))
