"""What `msrun` starts: runs the folder's cases in turn, and leaves their results there."""

import json
import pickle
import pkgutil
import sys
from pathlib import Path

import mindspore as ms
from mindspore import communication

from tests import support
from tests.st.engine.ranks import cases

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ms.set_device(support.DEVICE)
    communication.init()
    rank = communication.get_rank()
    for name, (function, arguments) in json.loads((folder / "cases.json").read_text()).items():
        print("case", name, flush=True)
        ms.set_context(mode=ms.PYNATIVE_MODE)
        ms.reset_auto_parallel_context()
        ms.set_auto_parallel_context(
            parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True
        )
        case = pkgutil.resolve_name(function) if ":" in function else getattr(cases, function)
        result = case(**arguments)
        (folder / f"{name}.{rank}.pickle").write_bytes(pickle.dumps(result))
