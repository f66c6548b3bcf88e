"""Each optimizer's weights after a few seeded steps. `results.npz` has those of release 3d2137f.

    PYTHONPATH=CHECKOUT python -m tests.data.results FILE

Their last bits follow the processor and the compiler. To compare two checkouts bit for bit, record
both on one machine.
"""

import sys

import mindspore as ms
import numpy as np

from tests import support
from tests.table import ROWS

STEPS = 8
RELEASED = [row for row in ROWS if row.name not in ("CAME", "NorMuon")]
OPTIONS = {"plain": {}, "options": {"clip_norm": 1.0, "accumulate": 2, "loss_scale": 3.0}}
# An oblong gradient leaves some of SOAP's first eigenvectors to rounding, and so to the processor.
SHAPES = {"SOAP": ((4, 4), (9,), (4, 4))}
CASES = ("plain-primitive", "plain-fused", "options-fused")


def result(row, options, backend):
    optimizer = row.build(
        support.parameters(SHAPES.get(row.name, support.SHAPES)),
        backend=backend,
        **OPTIONS[options],
    )
    return np.concatenate([each.ravel() for each in support.run(optimizer, STEPS)])


if __name__ == "__main__":
    ms.set_device("CPU")
    found = {
        f"{row.name}-{case}": result(row, *case.split("-")) for row in RELEASED for case in CASES
    }
    np.savez_compressed(sys.argv[1], **found)
