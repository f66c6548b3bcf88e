"""The library without what Windows lacks."""

import subprocess
import sys

from tests import support

SCRIPT = """
import builtins, ctypes, io, mmap, os, signal, sys, warnings
import mindspore as ms, numpy as np

ms.set_device("CPU")
for name in ("fcntl", "pwd", "grp", "resource", "termios"):
    sys.modules[name] = None
lacking = {
    os: "fork register_at_fork getuid geteuid sched_getaffinity sysconf O_DIRECTORY memfd_create",
    mmap: " ".join(name for name in dir(mmap) if name.startswith(("MAP_", "PROT_", "MADV_"))),
    signal: "SIGHUP SIGKILL pthread_sigmask",
}
for module, names in lacking.items():
    for name in names.split():
        delattr(module, name)

def refusing(function, is_lacking):
    def call(first, *rest, **named):
        if is_lacking(first):
            raise AssertionError(f"{first} was opened")
        return function(first, *rest, **named)
    return call

builtins.open = io.open = refusing(open, lambda path: str(path).startswith("/proc"))
ctypes.CDLL = refusing(ctypes.CDLL, lambda name: name is None)

import ms_optim

for mode in (ms.PYNATIVE_MODE, ms.GRAPH_MODE):
    ms.set_context(mode=mode)
    network = ms.nn.Dense(200, 100, weight_init="zeros", bias_init="zeros")
    with warnings.catch_warnings(record=True) as caught:
        optimizer = ms_optim.AdamW(network.trainable_params(), 0.5, weight_decay=0.0)
    print(optimizer.backend, *(each.message for each in caught))
    step = ms_optim.TrainStep(network, optimizer, ms.nn.MSELoss())
    step(ms.ops.ones((1, 200)), ms.ops.ones((1, 100)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert np.allclose(network.weight.asnumpy(), 0.5, 1e-4)

table = ms_optim.sparse.HostTable(np.ones((5000, 8), np.float32), ms_optim.SGD, learning_rate=1.0)
table.update(np.array([1]), np.ones((1, 8), np.float32))
assert table.gather(np.array([0, 1]))[:, 0].tolist() == [1, 0]
"""


def test_the_primitive_backend_needs_nothing_that_windows_lacks():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=support.ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("primitive ms_optim is using its slower primitive backend") == 1
    assert "fused kernels need Linux or macOS" in done.stdout
