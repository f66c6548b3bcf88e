"""What is kept of a run: its best tables, its checkpoints and its save."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from ms_optim import sparse
from ms_optim.kge.console import note, say
from ms_optim.kge.saves import checkpoint
from ms_optim.kge.saves.checkpoint import Checkpoint, Position, Run, Validations
from ms_optim.kge.saves.store import Save
from ms_optim.support.transaction import Content

Tables = Mapping[str, sparse.HostTable]
BEST = "best"


class Keeper:
    """Keeps a run's best tables and checkpoints. It touches tables only while all workers wait."""

    def __init__(self, save: Save | None, keeps_best: bool, patience: int | None) -> None:
        self._save, self._keeps_best, self._patience = save, keeps_best, patience
        self._validations = Validations()
        self._best: dict[str, np.ndarray] = {}
        self._run: Run | None = None
        self._resumed: Checkpoint | None = None
        self._checkpoint_folder: Path | None = None
        self.saved_in: Path | None = None

    @property
    def saves(self) -> bool:
        return self._save is not None

    def use_checkpoints(self, run: Run, resumed: Checkpoint | None, are_regular: bool) -> None:
        """Prepare for checkpoints. Unless they `are_regular`, only a halt makes a new run's."""
        save = self._save
        assert save is not None
        self._run, self._resumed = run, resumed
        self._checkpoint_folder = resumed.folder if resumed else None
        if resumed is None:
            if save.folder and are_regular:
                checkpoint.check_free(
                    save.folder / checkpoint.folder_name(save.dataset, save.model)
                )
        elif resumed.run.data_digest != run.data_digest:
            raise ValueError(
                f"cannot resume from {resumed.folder}: its run had other triples, weights or ids; "
                "give the same files as then, with their lines in the same order"
            )
        elif resumed.run.workers != run.workers:
            raise ValueError(
                f"cannot resume from {resumed.folder}: its run had {resumed.run.workers} "
                f"workers, and this one has {run.workers}; give the same --num_proc"
            )

    def restore(self, tables: Tables, workers: int) -> list[Position]:
        """Gives where each worker starts."""
        if self._resumed is None:
            return [Position() for _ in range(workers)]
        self._load(tables, self._resumed)
        self._validations = self._resumed.validations
        say(f"Resuming at step {self._resumed.step} from {self._resumed.folder}")
        return self._resumed.positions

    def _load(self, tables: Tables, resumed: Checkpoint) -> None:
        parts: dict[str, dict[str, np.ndarray]] = {}
        for name, array in resumed.arrays().items():
            owner, _, part = name.partition(".")
            parts.setdefault(owner, {})[part] = array
        for name, table in tables.items():
            table.load_state_dict(parts[name])
        self._best = {name: np.array(array) for name, array in parts.get(BEST, {}).items()}

    def validated(self, tables: Tables, step: int, mrr: float) -> None:
        """Record a validation. Of equal tables the later are kept, but count as no progress."""
        seen = self._validations
        if step == seen.last_step:  # The run was halted just after it, and has repeated it.
            return
        seen.last_step = step
        seen.since_best = 0 if mrr > seen.best_mrr else seen.since_best + 1
        if self.should_stop():
            say(f"Stopping at step {step}: no better MRR in {self._patience} validations")
        if mrr < seen.best_mrr:
            return
        seen.best_step, seen.best_mrr = step, mrr
        if self._keeps_best:
            for name, table in tables.items():
                self._best.pop(name, None)  # First, so that there are never two copies.
                self._best[name] = table.weights.copy()

    def should_stop(self) -> bool:
        return self._patience is not None and self._validations.since_best >= self._patience

    def paused(self, tables: Tables, positions: list[Position], is_final: bool) -> None:
        self._write_checkpoint(tables, positions, is_final, ", and the run goes on")

    def halted(self, tables: Tables, positions: list[Position]) -> None:
        if folder := self._write_checkpoint(tables, positions, False, ""):
            say(f"To go on: ms-optim kge train --resume {shlex.quote(str(folder))}")

    def finish(self, weights: Mapping[str, np.ndarray]) -> None:
        """Put the best tables in place, and save them."""
        if self._best:
            best = self._validations
            say(f"Keeping the tables of step {best.best_step}, with valid MRR {best.best_mrr:.4f}")
            for name, table in weights.items():
                table[...] = self._best.pop(name)
        self._check_finite(weights, "after training")
        if self._save:
            self.saved_in = self._stored(weights, self._save.write)
            say(f"Saved in {self.saved_in}")

    def _write_checkpoint(
        self, tables: Tables, positions: list[Position], is_final: bool, sequel: str
    ) -> Path | None:
        """Return its folder, or None after a note of the failure, which `sequel` continues."""
        step = checkpoint.step_of(positions)
        self._check_finite({name: each.weights for name, each in tables.items()}, f"at step {step}")
        arrays = {f"{BEST}.{name}": weights for name, weights in self._best.items()}
        for name, table in tables.items():
            parts = {"weights": table.weights, **table.state, "step": np.array(table.step)}
            arrays |= {f"{name}.{part}": array for part, array in parts.items()}

        def write(contents: Mapping[str, Content]) -> Path:
            save = self._save
            assert save is not None and self._run is not None
            folder = self._checkpoint_folder = self._checkpoint_folder or checkpoint.free_folder(
                save.own_folder(), save.dataset, save.model
            )
            checkpoint.write(folder, self._run, positions, self._validations, is_final, contents)
            return folder

        try:
            folder = self._stored(arrays, write)
        except (OSError, ValueError) as error:  # Ending the run would lose more than a checkpoint.
            note(f"could not write the checkpoint of step {step}{sequel}: {error}")
            return None
        say(f"Checkpoint of step {step} in {folder.parent}")
        return folder

    def _stored(
        self, arrays: Mapping[str, np.ndarray], write: Callable[[Mapping[str, Content]], Path]
    ) -> Path:
        """Write whole arrays, and return their folder."""
        return write(arrays)

    def _check_finite(self, tables: Mapping[str, np.ndarray], when: str) -> None:
        """The loss is sampled before an update, and from a few rows."""
        for name, table in tables.items():
            if not np.isfinite([table.min(), table.max()]).all():
                raise ValueError(f"the {name} table is not finite {when}; lower --lr or --gamma")
