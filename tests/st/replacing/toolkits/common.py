"""What the toolkits' scripts share. They know nothing of ms_optim: `ms-optim run` starts them.

A script trains each of its cases for an epoch, and then resumes every earlier run for another.
"""

import argparse
import json
import logging
import re
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

STEPS = 4


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)
        self.head = nn.Dense(2 * 4 * 4, 3)
        for seed, each in enumerate(self.trainable_params()):
            values = np.random.default_rng(seed).normal(0, 0.5, each.shape)
            each.set_data(ms.Tensor(values, ms.float32))

    def construct(self, images):
        return self.head(self.norm(self.conv(images)).reshape((images.shape[0], -1)))


def batches(columns=("images", "labels")):
    images = np.random.default_rng(9).normal(size=(4 * STEPS, 1, 4, 4)).astype(np.float32)
    labels = np.arange(4 * STEPS, dtype=np.int32) % 3
    return ms.dataset.NumpySlicesDataset((images, labels), list(columns), shuffle=False).batch(4)


class LoggedRates(logging.Handler):
    def __init__(self):
        super().__init__()
        self.rates = []

    def emit(self, record):
        self.rates += map(float, re.findall(r"lr:? ([-\d.e]+)", record.getMessage()))


def main(train, cases, logger):
    """`train(folder, earlier, **case)` gives the network and the optimizer."""
    parser = argparse.ArgumentParser()
    parser.add_argument("device")
    parser.add_argument("mode", type=int)
    parser.add_argument("folder", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    arguments, results, logged = parser.parse_args(), {}, LoggedRates()
    ms.set_device(arguments.device)
    ms.set_context(mode=arguments.mode)
    logger.addHandler(logged)
    logger.setLevel(logging.INFO)
    for name, case in cases.items():
        for number, earlier in enumerate([None, arguments.folder, *arguments.others]):
            folder = arguments.folder / name / str(number)
            folder.mkdir(parents=True)
            network, optimizer = train(folder, earlier and earlier / name / "0", **case)
            while ms.async_ckpt_thread_status():
                time.sleep(0.01)
            results.setdefault(name, []).append(
                {
                    "class": type(optimizer).__module__,
                    "rates": logged.rates,
                    "weights": [each.asnumpy().tolist() for each in network.get_parameters()],
                }
            )
            logged.rates = []
    (arguments.folder / "results.json").write_text(json.dumps(results))
