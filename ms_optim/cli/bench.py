"""`ms-optim bench`: the time of a step on this machine, beside its peers and its limit."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import gc
import itertools
import json
from keyword import iskeyword
from pathlib import Path

import mindspore as ms

import ms_optim
from ms_optim import devices
from ms_optim.backends.fused import compilers
from ms_optim.backends.fused.library import thread_count
from ms_optim.bench import measure, report
from ms_optim.bench.contenders import MODES
from ms_optim.bench.workloads import WORKLOADS
from ms_optim.cli.outputs import check_file, check_plot, write_whole
from ms_optim.settings import checks

_DTYPES = ("float32", "float16")


def _setting(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    return name, value if value.isidentifier() and not iskeyword(value) else ast.literal_eval(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [name for name in ms_optim.names() if name not in ("LARS", "LBFGS", "LazyAdam")]
    parser.epilog = "a quick run: ms-optim bench --optimizers AdamW --workloads small"
    parser.add_argument(
        "--optimizers",
        nargs="+",
        default=["AdamW", "ASGD"],
        choices=names,
        metavar="NAME",
        help="which to time (default: AdamW ASGD), of %(choices)s",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=["resnet50", "bert", "small"],
        choices=WORKLOADS,
        help="whose parameter shapes to use; small is 500 tensors of 1,024, and many is 1,600 "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--modes",
        nargs="+",
        default=list(MODES),
        choices=MODES,
        help="MindSpore's modes to time (default: both)",
    )
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=list(_DTYPES),
        choices=(*_DTYPES, "bfloat16"),
        help="of weights and gradients; all but float32 have masters (default: float32 float16)",
    )
    parser.add_argument(
        "--state-dtype",
        choices=("float32", "bfloat16", "int8"),
        help="of our optimizer's state; the peers keep float32",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        default=list(measure.PEERS),
        choices=measure.PEERS,
        help="what to compare with; stock is mindspore.nn (default: all; --peers alone skips them)",
    )
    parser.add_argument(
        "--backend",
        choices=("auto", "fused", "primitive"),
        default="auto",
        help="which of ours to time (default: auto)",
    )
    parser.add_argument(
        "--set",
        nargs="+",
        default=[],
        type=_setting,
        metavar="NAME=VALUE",
        help="arguments for our optimizer alone, such as clip_norm=1.0 master_bits=24",
    )
    parser.add_argument(
        "--device",
        choices=[each.name for each in devices.WITH_FUSED_KERNELS],
        type=str.upper,
        help="where to run (default: MindSpore's device)",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=7,
        help="how often to time each; raise it if results vary (default: 7)",
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the results to this file"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="also draw a chart to this .png, .svg or .pdf file",
    )


def run(arguments: argparse.Namespace) -> int:
    checks.integer(at_least=1)("--rounds", arguments.rounds)
    if arguments.json:
        check_file(arguments.json)
    if arguments.plot:
        check_plot(arguments.plot)
    if arguments.device:
        try:
            ms.set_device(arguments.device)
        except RuntimeError as error:
            raise ValueError(
                f"MindSpore cannot use the {arguments.device}; `ms-optim doctor` says why"
            ) from error
    compilers.cpu_compiler()  # The limit's loop needs one, whichever backend runs.
    setting = {
        "ms_optim": ms_optim.__version__,
        "mindspore": ms.__version__,
        "device": devices.current().name,
        "threads": thread_count(),
    }
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    print(report.heading())
    options = {"backend": arguments.backend, **dict(arguments.set)}
    if arguments.state_dtype:
        options["state_dtype"] = arguments.state_dtype
    results = []
    for workload, dtype, name, mode in itertools.product(
        arguments.workloads, arguments.dtypes, arguments.optimizers, arguments.modes
    ):
        case = (name, workload, dtype, mode, arguments.rounds, tuple(arguments.peers))
        results.append(measure.measure(*case, **options))
        print(report.row(results[-1]), flush=True)
        gc.collect()
    failures = {each.optimizer: each.stock_failure for each in results if each.stock_failure}
    for name, failure in failures.items():
        print(f"The stock {name} fails: {failure}")
    if arguments.json:
        rows = [dataclasses.asdict(result) for result in results]
        text = json.dumps({**setting, "results": rows}, indent=1) + "\n"
        write_whole(arguments.json, text.encode())
    if arguments.plot:
        write_whole(arguments.plot, report.draw(results, arguments.plot.suffix[1:].lower()))
    return 0 if all(result.is_right for result in results) else 1
