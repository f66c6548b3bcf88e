"""Turns flags into the parts of a run, and refuses those that contradict each other."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

from ms_optim.backends.fused.library import thread_count
from ms_optim.kge.console import note
from ms_optim.kge.data.sampling import BatchShape, Dropout
from ms_optim.kge.flag_kinds import setting_of, spelled, unless_off
from ms_optim.kge.models.objective import LossSpec
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.training.jobs import Intervals, Runtime
from ms_optim.kge.training.optimizers import RowOptimizer, defaults_of
from ms_optim.kge.training.runs import Evaluation
from ms_optim.kge.training.trainer import Recipe


def model(flags: Namespace) -> ModelSpec:
    doubled = flags.double_ent, flags.double_rel
    return ModelSpec(flags.model_name, flags.hidden_dim, flags.gamma, *doubled, flags.reciprocal)


def optimizer_flags(flags: Namespace, optimizer: str, model_name: str) -> dict[str, object]:
    """Return `--lr` and `--optimizer_args` with their defaults, so that a run records those too."""
    rate, settings = defaults_of(optimizer, model_name)
    settings = {**settings, **dict(map(setting_of, flags.optimizer_args or ()))}
    words = [spelled(*each) for each in settings.items()]
    return {"lr": flags.lr or rate, "optimizer_args": words or None}


def recipe(flags: Namespace) -> Recipe:
    """Until `for_graph`, a negative stands for itself alone."""
    spec, negatives = model(flags), unless_off(flags.neg_sample_size)
    if negatives is None and (flags.neg_deg_sample or flags.neg_chunk_size != -1):
        raise ValueError(
            "--neg_sample_size -1 makes every entity a negative of the whole batch, "
            "so drop --neg_deg_sample and --neg_chunk_size"
        )
    loss = LossSpec(
        flags.adversarial_temperature if flags.neg_adversarial_sampling else None,
        flags.regularization_coef,
        flags.regularization_norm,
        flags.loss_genre,
        flags.margin,
        flags.pairwise,
        flags.neg_deg_sample,
        flags.n3,
    )
    if "margin" in flags.given and not loss.is_hinge:
        note("--margin counts only with --loss_genre Hinge")
    if "adversarial_temperature" in flags.given and loss.temperature is None:
        note("--adversarial_temperature counts only with -adv")
    chunk = unless_off(flags.neg_chunk_size) or negatives or flags.batch_size
    dropout = Dropout(flags.dropout, spec.query_width) if flags.dropout else None
    optimizer = RowOptimizer(flags.optimizer, dict(map(setting_of, flags.optimizer_args or ())))
    shape = BatchShape(flags.batch_size, chunk, negatives, dropout)
    return Recipe(spec, loss, shape, flags.lr, flags.async_update, optimizer)


def for_graph(recipe: Recipe, entity_count: int) -> Recipe:
    share = entity_count / (recipe.batch.negatives or entity_count)
    return replace(recipe, loss=replace(recipe.loss, entities_per_negative=share))


def intervals(flags: Namespace) -> Intervals:
    if not flags.valid and (flags.early_stop or flags.no_keep_best):
        raise ValueError("--early_stop and --no_keep_best need --valid")
    return Intervals(
        flags.max_step,
        flags.log_interval,
        flags.eval_interval,
        unless_off(flags.force_sync_interval),
        flags.checkpoint_interval,
    )


def evaluation(flags: Namespace, splits: list[str]) -> Evaluation:
    filtered = not flags.no_eval_filter
    if flags.neg_deg_sample_eval and filtered:
        raise ValueError("--neg_deg_sample_eval needs --no_eval_filter")
    sizes = {
        split: unless_off(vars(flags).get(f"neg_sample_size_{split}") or flags.neg_sample_size_eval)
        for split in splits
    }
    return Evaluation(
        flags.batch_size_eval, flags.eval_percent, filtered, sizes, flags.neg_deg_sample_eval
    )


def runtimes(flags: Namespace, trains: bool) -> list[Runtime]:
    gpus = [unless_off(number) for number in flags.gpu]
    on_cpu, workers, mixed = None in gpus, flags.num_proc, flags.mix_cpu_gpu
    if on_cpu and len(gpus) > 1:
        raise ValueError(f"--gpu -1 means the CPU and must stand alone, got {flags.gpu}")
    if workers < len(gpus):
        workers = len(gpus)
        note(f"--num_proc becomes {workers}, one for each GPU")
    if on_cpu and mixed:
        note("without --gpu the tables are in host memory anyway, so --mix_cpu_gpu changes nothing")
    if not on_cpu and not mixed and trains and (workers > 1 or flags.async_update):
        mixed = True
        note("--mix_cpu_gpu is on, since several workers and --async_update need host tables")
    threads = flags.num_thread or max(1, thread_count() // workers)
    return [Runtime(flags.mode, gpus[k % len(gpus)], mixed, threads) for k in range(workers)]
