"""What the knowledge-graph tests share. As a script, it writes the learnable graph in a folder."""

import contextlib
import io
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

GROUPS, MEMBERS, RELATIONS = 12, 5, 6


def write_learnable_graph(folder):
    """Relation k pairs off the groups, and links every member of one to every member of the other.

    The pairing is symmetric, so DistMult can learn it. Ranking at random gives an MRR near 0.08.
    """
    generator = np.random.default_rng(0)
    lines = []
    for relation in range(RELATIONS):
        for one, other in generator.permutation(GROUPS).reshape(-1, 2):
            for a, b in np.ndindex(MEMBERS, MEMBERS):
                lines.append(f"e{one}_{a}\trel{relation}\te{other}_{b}\n")
                lines.append(f"e{other}_{b}\trel{relation}\te{one}_{a}\n")
    folder.mkdir(parents=True, exist_ok=True)
    splits = np.split(generator.permutation(lines), [100, 200])
    for name, split in zip(("valid", "test", "train"), splits):
        (folder / f"{name}.txt").write_text("".join(split))


def kge(words):
    """Gives the exit status, the output and the error output."""
    from ms_optim.cli.main import main  # The script runs without MindSpore.

    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            status = main(["kge", *words.split()])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue(), errors.getvalue()


def figures(words):
    status, output, errors = kge(words)
    assert status == 0, errors
    return parsed(output)


def parsed(output):
    return {name: float(value) for name, value in re.findall(r"Test average (\S+): (.+)", output)}


def run_here(jobs, shared, listen, environment, should_stop=lambda: False):
    """Stands in for `run_jobs` with one job, since a worker takes seconds to start."""
    from ms_optim.kge.training.team import HaltError  # The script runs without MindSpore.

    (job,), halts = jobs, [HaltError]

    def report(event):
        if listen(0, event) and halts:
            raise halts.pop()

    with mock.patch.object(type(job.runtime), "start"):
        job.run(shared, SimpleNamespace(report=report, barrier=should_stop))


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def load(root, files, notes=None, **options):
    from ms_optim.kge.data.graph import load_graph  # The script runs without MindSpore.

    write(root if "data_files" in options else root / "toy", files)
    return load_graph(root, "toy", ([] if notes is None else notes).append, **options)


def named(graph, split="train"):
    entities, relations = graph.entity_names, graph.relation_names
    return [(entities[h], relations[r], entities[t]) for h, r, t in getattr(graph, split)]


def moments_of(action, folder):
    """Copies of the folder as a kill would leave it, before each change that `action` makes."""
    copies = []

    def copying(function):
        def call(*arguments, **options):
            copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))
            return function(*arguments, **options)

        return call

    changes = ("fsync", "rename", "replace", "unlink", "rmdir")
    with mock.patch.multiple(os, **{name: copying(getattr(os, name)) for name in changes}):
        action()
    assert copies
    return [Path(copy) for copy in copies]


def plain_score(spec, h, r, t, projection=None):
    """The papers' formulas for one triple, on NumPy arrays or torch tensors."""
    half = len(h) // 2

    def complex_(x):
        return x[:half] + 1j * x[half:]

    if spec.name == "DistMult":
        return (h * r * t).sum()
    if spec.name == "ComplEx":
        return (complex_(h) * complex_(r) * complex_(t).conj()).sum().real
    if spec.name == "SimplE":
        both = h[:half] * r[:half] * t[half:] + t[:half] * r[half:] * h[half:]
        return (both.sum() / 2).clip(-20, 20)
    if spec.name == "RESCAL":
        return h @ r.reshape(len(h), len(h)) @ t
    if spec.name == "RotatE":
        rotation = np.e ** (1j * r * np.pi * spec.hidden_dim / (spec.gamma + 2))
        return spec.gamma - abs(complex_(h) * rotation - complex_(t)).sum()
    if spec.name == "TransR":
        matrix = projection.reshape(len(h), len(r))
        return spec.gamma - abs(h @ matrix + r - t @ matrix).sum()
    if spec.name == "TransE_l1":
        return spec.gamma - abs(h + r - t).sum()
    assert spec.name in ("TransE", "TransE_l2")
    return spec.gamma - ((h + r - t) ** 2).sum() ** 0.5


def small_spec(name, reciprocal=False):
    """TransR's matrices are not square, so that a transposed one cannot pass."""
    from ms_optim.kge.models.scores import ModelSpec  # The script runs without MindSpore.

    return ModelSpec(name, 6, 3.0, name in ("RotatE", "TransR"), reciprocal=reciprocal)


def random_tables(spec, entities, relations, seed=0):
    generator = np.random.default_rng(seed)
    shapes = spec.table_shapes(entities, relations).values()
    return [generator.normal(scale=0.5, size=shape).astype(np.float32) for shape in shapes]


def triple_score(spec, tables, head, relation, tail):
    entities, relations, *projections = tables
    rows = (entities[head], relations[relation], entities[tail])
    return plain_score(spec, *rows, *(table[relation] for table in projections))


if __name__ == "__main__":
    write_learnable_graph(Path(sys.argv[1]))
