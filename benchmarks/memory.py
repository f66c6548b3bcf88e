"""Bytes for each parameter of AdamW's smallest form: at the peak of training, and in a checkpoint.

    python benchmarks/memory.py

The network only makes a gradient for each weight, last layer first, so no activations are counted.
"""

import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

import ms_optim
from ms_optim.backends import memory
from ms_optim.bench import workloads
from ms_optim.bench.measure import peak, reset_peak

SMALLEST = {"state_dtype": "int8", "master_bits": 24, "compact_checkpoints": True}


def filled(shape):
    return ms.Tensor.from_numpy(np.full(shape, 0.01, memory.numpy_dtype("bfloat16")))


class Layer(nn.Cell):
    def construct(self, x, weight):
        return x + 1

    def bprop(self, x, weight, result, slope):
        return slope, filled(weight.shape)


class Network(nn.Cell):
    def __init__(self, shapes):
        super().__init__()
        self.layer = Layer()
        self.weights = ms.ParameterTuple(
            ms.Parameter(filled(shape), f"w{index}") for index, shape in enumerate(shapes)
        )

    def construct(self, x):
        for weight in self.weights:
            x = self.layer(x, weight)
        return x


def measure(shapes, release):
    """The peak, with the weights, and the size of the optimizer's checkpoint."""
    network = Network(shapes)
    count = sum(each.size for each in network.weights)
    before = reset_peak() - sum(each.nbytes for each in network.weights)
    optimizer = ms_optim.AdamW(network.weights, **SMALLEST)
    step = ms_optim.TrainStep(network, optimizer, release_gradients=release)
    for _ in range(3):
        step(ms.Tensor(0.0)).asnumpy()
    most = peak() - before
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimizer.ckpt")
        ms.save_checkpoint(optimizer.state_dict(), str(path))
        return most / count, path.stat().st_size / count


def main():
    measure([(4096,)] * 2, release=True)  # MindSpore's own start is not the optimizer's.
    print("| Workload | Peak | With release_gradients | Checkpoint |\n|---|---|---|---|")
    for name in ("resnet50", "bert"):
        (released, size), (plain, _) = (
            measure(workloads.WORKLOADS[name], release) for release in (True, False)
        )
        print(f"| {name} | {plain:.2f} | {released:.2f} | {size:.2f} |", flush=True)


if __name__ == "__main__":
    main()
