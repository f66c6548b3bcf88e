"""`ms-optim report`: a Monitor's log as one page."""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

from ms_optim.cli.outputs import check_file, write_whole
from ms_optim.report.findings import findings_of
from ms_optim.report.run import read_run
from ms_optim.support.files import printable

_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: ms-optim run --monitor logs train.py; ms-optim report logs"
    parser.add_argument("folder", type=Path, help="what ms_optim.Monitor has written, even so far")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: FOLDER/report.html")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("the report needs matplotlib: pip install matplotlib")
    from ms_optim.report.page import page, summary

    folder = arguments.folder
    output, logged = arguments.output or folder / "report.html", read_run(folder)
    check_file(output)
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output must end in .html, got {str(output)!r}")
    findings = findings_of(logged)
    write_whole(output, page(printable(folder.resolve().name), logged, findings).encode())
    print(summary(logged))
    for each in findings:
        more = f" and {len(each.tensors) - _SHOWN:,} more" if len(each.tensors) > _SHOWN else ""
        names = f"\n  Tensors: {', '.join(each.tensors[:_SHOWN])}{more}" if each.tensors else ""
        print(f"{each.title}. {each.text}{names}\n  Remedy: {each.remedy}")
    print(f"{'' if findings else 'No findings. '}Wrote {printable(str(output))}")
    return 0
