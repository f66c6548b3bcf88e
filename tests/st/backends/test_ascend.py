"""What a step would ask of Ascend, held to MindSpore's documentation."""

import collections
import re

import mindspore as ms
import numpy as np
import pytest
from mindspore import ops
from mindspore.train.mind_ir_pb2 import ModelProto, TensorProto

import ms_optim
from ms_optim import devices
from ms_optim.backends import transfer
from tests import support
from tests.table import ROWS

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="the CPU stands in for Ascend")

SHAPES = [(6, 7), (6, 7), (70, 65)]
EVERYTHING = {
    "learning_rate": ms_optim.schedules.piecewise([2], [0.1, 0.01]),
    "clip_norm": 1.0,
    "accumulate": 2,
    "loss_scale": ms_optim.DynamicLossScale(4),
    "ema": 0.9,
    "cautious": True,
    "grad_centralization": True,
}
OPTIONS = {
    "none": (ms.float32, {}),
    "everything": (ms.float16, EVERYTHING),
    "guards": (ms.float32, {"statistics": True, "skip_spikes": True, "zclip": True}),
    "bytes": (ms.float16, {"state_dtype": "int8", "master_bits": 24}),
    "halves": (ms.bfloat16, {"state_dtype": "bfloat16", "master_weights": False}),
}
QUICK = ("AdamWeightDecay", "Momentum", "SOAP")
# They shape a graph, and are no kernels.
STRUCTURE = {
    *("Return", "MakeTuple", "TupleGetItem", "Load", "UpdateState", "Depend"),
    *("Switch", "Partial", "TensorMove"),
}
# What a Tensor's operators and methods become.
DOCUMENTED_AS = {
    **dict.fromkeys(("LessScalar", "GreaterScalar", "GreaterEqualScalar"), ops.less),
    **{"Muls": ops.mul, "Divs": ops.div, "AddScalar": ops.add, "SubScalar": ops.sub},
    **{"SumExt": ops.sum, "MeanExt": ops.mean, "InplaceCopy": ms.Tensor.copy_},
    "ClampScalar": ops.clamp,
}
NAMES_OF_DTYPES = {"FLOAT": "float32", "DOUBLE": "float64"}


@pytest.fixture(autouse=True)
def as_on_ascend(monkeypatch):
    monkeypatch.setattr(devices, "current", lambda: devices.ASCEND)
    for module in (transfer, support):
        monkeypatch.setattr(module, "on_device", lambda tensor: tensor)


def ops_in_a_step(optimizer, folder):
    """The dtypes of each op's results. What is placed on the host is left out."""
    ms.set_context(mode=ms.GRAPH_MODE)
    gradients = [ms.Tensor(each) for each in support.gradient_arrays(0, SHAPES)]
    path, model = folder / "step.mindir", ModelProto()
    ms.export(
        support.CompiledStep(optimizer), *gradients, file_name=str(path), file_format="MINDIR"
    )
    model.ParseFromString(path.read_bytes())
    on_device = {
        f"REF::{each.name}": each.op_type
        for each in model.primitives
        if "primitive_target" not in (attribute.name for attribute in each.attribute)
    }
    found = collections.defaultdict(set)
    for node in (node for graph in (model.graph, *model.functions) for node in graph.node):
        tensors = (tensor for attribute in node.attribute for tensor in attribute.tensors)
        names = [TensorProto.DataType.Name(each.data_type) for each in tensors]
        if node.op_type in on_device:
            found[on_device[node.op_type]].update(NAMES_OF_DTYPES.get(n, n.lower()) for n in names)
    return found


def documentation(name):
    text = getattr(DOCUMENTED_AS.get(name) or getattr(ops, name, None), "__doc__", None) or ""
    for function in re.findall(r"Refer to :func:`mindspore\.ops\.(\w+)`", text):
        text += getattr(ops, function).__doc__
    return text


def complaints(found):
    for name in found.keys() - STRUCTURE:
        text = documentation(name)
        if not re.search(r"Supported Platforms:\s*``Ascend``", text):
            yield f"{name} is not documented for Ascend"
        listed = re.search(r"- Ascend: ([\w, ]+)", text)
        for dtype in found[name]:
            if dtype == "float64" or (listed and dtype not in re.findall(r"\w+", listed[1])):
                yield f"{name} has no {dtype} on Ascend"


@pytest.mark.parametrize(
    ("row", "options"),
    [
        *(
            pytest.param(
                row, "none", id=row.name, marks=() if row.name in QUICK else pytest.mark.full
            )
            for row in ROWS
        ),
        *(
            pytest.param(row, options, id=options)
            for row in ROWS
            for options in list(OPTIONS)[1:]
            if row.name == "Lamb"
        ),
    ],
)
def test_each_op_and_dtype_is_documented_for_ascend(row, options, tmp_path):
    dtype, settings = OPTIONS[options]
    optimizer = row.build(support.parameters(SHAPES, dtype), **settings, backend="primitive")
    found = ops_in_a_step(optimizer, tmp_path)
    assert {"Assign", "AssignAdd"} & found.keys() and not sorted(complaints(found))


@pytest.mark.some(3)
@pytest.mark.parametrize("first", [0, 2**24])
@pytest.mark.parametrize("name", ["AdamW", "Adam", "AdamWeightDecay", "AdaMax", "Lamb", "ASGD"])
def test_the_ops_that_ascend_is_given_compute_the_step(name, first, monkeypatch):
    def trained(backend):
        rates = ms_optim.schedules.piecewise([1, 2], [0.01, 0, 0.1])
        settings = {"learning_rate": rates, "weight_decay": 0.1, "backend": backend}
        optimizer = ms_optim.create(name, support.parameters(SHAPES), **settings)
        for count in optimizer.update_counts[1:]:
            count.set_data(ms.Tensor(first + 5, ms.int32))
        return support.run(optimizer, 4)

    ours = trained("primitive")
    monkeypatch.undo()
    support.assert_close(ours, trained("fused"), 2e-5)


def test_the_check_finds_what_ascend_lacks():
    found = {"Eigh": set(), "Assert": set(), "Add": {"float64"}, "Mul": {"float32"}}
    assert len(list(complaints(found))) == 3


def test_counters_go_past_what_float32_can_count():
    optimizer = ms_optim.ASGD(support.parameters(), backend="primitive")
    for counter in (optimizer.global_step, *optimizer.update_counts):
        counter.set_data(ms.Tensor(np.full(counter.shape, 2**24, np.int32)))
    for number in range(3):
        optimizer(tuple(map(ms.Tensor, support.gradient_arrays(number))))
    assert optimizer.global_step.asnumpy() == 2**24 + 3
    assert set(support.numbers(optimizer.update_counts)) == {2**24 + 3}
