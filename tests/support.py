"""What the tests share: parameters, gradients, and a step in either mode."""

import os
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

from ms_optim._mindspore import private, release
from ms_optim.backends.memory import to_numpy
from ms_optim.backends.transfer import on_device

ROOT = Path(__file__).parents[1]
DEVICE = os.environ.get("MS_OPTIM_TEST_DEVICE", "CPU")
MODES = {"pynative": ms.PYNATIVE_MODE, "graph": ms.GRAPH_MODE}
BACKENDS = ("fused", "primitive")
SHAPES = ((5, 7), (9,), (5, 7))
gpu_only = pytest.mark.skipif(DEVICE != "GPU", reason="about the GPU")


def of_mindspores_api(name):
    return private("mindspore.graph.api mindspore.common.api", name, None)


def skip_before(version, fault):
    if release() < version:
        pytest.skip(f"in MindSpore {ms.__version__}, {fault}")


def compiled_graphs():
    by_cell = of_mindspores_api("cells_compile_cache").values()
    return set(of_mindspores_api("ms_compile_cache")).union(*by_cell)


def paths(*quick):
    """Parametrizes `mode` and `backend`; all but the `quick` pairs run only with --full."""
    cases = [
        pytest.param(mode, backend, marks=() if (mode, backend) in quick else pytest.mark.full)
        for mode in MODES
        for backend in BACKENDS
    ]
    return pytest.mark.parametrize(("mode", "backend"), cases, indirect=True)


def tensor(values, dtype=ms.float32):
    """On the device, as an op would leave it: a tensor that is still on the host takes a detour."""
    return on_device(_on_host(values, dtype))


def _on_host(values, dtype):
    return ms.Tensor(np.array(values, np.float32), dtype)


def parameter(values, name="w", dtype=ms.float32):
    return ms.Parameter(_on_host(values, dtype), name=name)


def random_arrays(shapes=SHAPES, seed=0):
    generator = np.random.default_rng(seed)
    return [np.asarray(generator.normal(size=shape), np.float32) for shape in shapes]


def parameters(shapes=SHAPES, dtype=ms.float32, seed=0):
    arrays = random_arrays(shapes, seed)
    return [parameter(array, f"layer{i}.weight", dtype) for i, array in enumerate(arrays)]


def gradient_arrays(step, shapes=SHAPES):
    return random_arrays(shapes, seed=1000 + step)


def values(tensors):
    """Copies, as arrays; bfloat16 becomes float32."""
    return [np.array(to_numpy(each)) for each in tensors]


def state_of(optimizer):
    return {key: np.array(value.asnumpy()) for key, value in optimizer.state_dict().items()}


class CompiledStep(ms.nn.Cell):
    def __init__(self, optimizer):
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer

    def construct(self, *gradients):
        return self.optimizer(gradients)


def stepper(optimizer):
    """`step(gradients)`, inside a compiled graph in graph mode. Takes arrays, Tensors or None."""
    cell = CompiledStep(optimizer)

    def step(gradients):
        weights = optimizer.parameters
        return cell(
            *(
                each if each is None or isinstance(each, ms.Tensor) else tensor(each, weight.dtype)
                for each, weight in zip(gradients, weights)
            )
        )

    return step


def run(optimizer, steps, first=0):
    """Take steps with the seeded gradients of `gradient_arrays`, and give the weights."""
    step, shapes = stepper(optimizer), [weight.shape for weight in optimizer.parameters]
    for number in range(first, first + steps):
        step(gradient_arrays(number, shapes))
    return values(optimizer.parameters)


def run_torch(build, steps, shapes=SHAPES):
    """The same run with the torch optimizer that `build(parameters)` gives."""
    import torch

    weights = [torch.nn.Parameter(torch.tensor(array)) for array in random_arrays(shapes)]
    optimizer = build(weights)
    for number in range(steps):
        for weight, gradient in zip(weights, gradient_arrays(number, shapes)):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
    return [weight.detach().numpy() for weight in weights], optimizer


def with_adams_op(tolerance, backend):
    """MindSpore's Adam op on GPU rounds 0.999 to float32 first, so 1 - beta2 is off by 1.3e-5."""
    return 2e-5 if (DEVICE, backend) == ("GPU", "primitive") else tolerance


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    """Bit for bit: two lists of arrays, or two dicts of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
    assert len(actual) == len(expected)
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        np.testing.assert_array_equal(actual[key], expected[key], err_msg=str(key), strict=True)


def assert_backends_agree(fused, primitive, absolute=1e-6):
    """Two dicts of arrays."""
    assert fused.keys() == primitive.keys()
    for key, value in fused.items():
        np.testing.assert_allclose(
            value, primitive[key], 1e-5, absolute, equal_nan=False, err_msg=str(key)
        )


def near(expected, tolerance=1e-5):
    return pytest.approx(np.asarray(expected), abs=tolerance, rel=0)


def numbers(tensors):
    """Of tensors that hold one each."""
    return np.ravel(values(tensors))


def through_a_file(saved, folder):
    """What `load_checkpoint` gives for a Cell or a dict."""
    path = str(folder / f"{len(list(folder.iterdir()))}.ckpt")
    ms.save_checkpoint(saved, path)
    return ms.load_checkpoint(path)


def load(loader, optimizer, saved):
    """State and weights, by either way that tolerates other layers."""
    if loader == "load_param_into_net":
        return ms.load_param_into_net(optimizer, saved)
    for weight in optimizer.parameters:
        if weight.name in saved:
            weight.set_data(saved[weight.name])
    return optimizer.load_state_dict(saved, strict=loader == "strict")


def loaders(*names):
    return pytest.mark.parametrize("loader", ["load_param_into_net", *(names or ["strict"])])
