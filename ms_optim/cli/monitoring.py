"""`ms-optim run --monitor`: a Monitor for each optimizer that an unedited script steps."""

from __future__ import annotations

import weakref
from pathlib import Path

from mindspore import nn

from ms_optim.cell.optimizer import OBSERVERS, Optimizer
from ms_optim.replacing.classes import LOGGER
from ms_optim.settings.options import PRESET
from ms_optim.training.logs import CsvLog
from ms_optim.training.monitor import Monitor


def monitor_all(folder: Path) -> None:
    """Log the first optimizer that takes a step in `folder`, and the others in folders below."""
    folder = folder.absolute()  # The script may change the working directory.
    folder.mkdir(parents=True, exist_ok=True)
    CsvLog(folder)  # It refuses other programs' files, before the script has begun.
    monitors: dict[int, Monitor] = {}

    def watch(built: Optimizer) -> None:
        """Wait for a step, since some optimizers are built only to be wrapped or replaced."""
        listeners, weak = built._engine.surroundings.listeners, weakref.ref(built)

        def start() -> None:
            listeners.remove(start)
            if (optimizer := weak()) is not None and optimizer._engine.request.options[
                "statistics"
            ]:
                own = folder / f"optimizer-{len(monitors) + 1}" if monitors else folder
                monitors[id(optimizer)] = Monitor(own, optimizer)
                LOGGER.info(f"ms_optim: logging {type(optimizer).__name__} to {own}")

        listeners.append(start)

    def step_and_log(cell: nn.TrainOneStepCell, *args: object, **kwargs: object) -> object:
        outputs = super(nn.TrainOneStepCell, cell).__call__(*args, **kwargs)
        if (monitor := monitors.get(id(cell.optimizer))) is not None:
            monitor._log_if_a_loss(outputs)
        return outputs

    PRESET["statistics"] = True
    OBSERVERS.append(watch)
    nn.TrainOneStepCell.__call__ = step_and_log
