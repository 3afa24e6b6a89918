"""From a recipe to a job: its data is indexed, checked, planned and described."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from raymill import storage
from raymill.api.loading import with_start
from raymill.cluster import on_cluster, uses_ray
from raymill.config import Config
from raymill.data import splits
from raymill.data.examples import Corpus
from raymill.data.fingerprints import Mapper, digest
from raymill.data.index import VERSION, Indexer, map_in_processes
from raymill.data.mixture import MixturePlan, each_source, mixed, sources_of
from raymill.data.planning import plan_for
from raymill.engine import hardware, optimizer
from raymill.engine.job import Job
from raymill.engine.recipe import Recipe
from raymill.errors import InputError
from raymill.run.folder import RunFolder, asset_hashes
from raymill.run.metrics import base_name


def mapper_for(config: Config, stack: ExitStack) -> Mapper:
    """What runs the index's tasks in parallel. It joins the cluster, if any, and refuses workers that cannot fit."""
    if uses_ray(config.scale) and on_cluster():
        from raymill.cluster import pool, resources, session

        resources.place(config.scale, stack.enter_context(session.connect()))
        return pool.map_in_tasks
    hardware.check_room(config.scale.device, config.scale.workers)
    return map_in_processes


def index(
    recipe: Recipe[Any, Any], cache: str, mapper: Mapper = map_in_processes, version: int = VERSION
) -> tuple[Job, Indexer]:
    indexer = Indexer(cache, mapper, recipe.config.data.skip_bad, version=version)
    return job_of(recipe, indexer), indexer


def index_for_trials(
    recipe: Recipe[Any, Any], root: RunFolder, mapper: Mapper = map_in_processes, version: int = VERSION
) -> tuple[Job, Indexer]:
    """Fills the shared cache, so that trials which start together do not each do it."""
    try:
        return index(with_start(recipe, root), recipe.config.data.cache, mapper, version)
    finally:
        root.forget_start()


def job_of(recipe: Recipe[Any, Any], indexer: Indexer) -> Job:
    """Indexes the data, and refuses what could not be trained or validated on."""
    optimizer.check(recipe.config)
    if base_name(metric := recipe.config.train.best_metric) not in {"val_loss", *recipe.goals}:
        raise InputError(f"train.best_metric: choose from {', '.join(recipe.goals)}, not {metric!r}")
    with storage.listing_once(indexer.cache):
        data, corpus = recipe.config.data, corpus_of(recipe, indexer)
        if not len(corpus.train):
            cause = f"; the first bad record: {indexer.skipped[0]}" if indexer.skipped else ""
            cause += "".join(f"; {notice}" for notice in indexer.notices)
            raise InputError(f"data.path: {data.path} holds no examples to train on{cause}")
        indexer.places = splits.outcome(indexer, data)
        indexer.notices.insert(0, splits.describe(indexer.places))
        version = f"-{indexer.version}" if indexer.version > 1 else ""
        fingerprint = f"{indexer.fingerprint}-{digest(recipe.origin(corpus.assets))}{version}"
        val = corpus.val.sample(data.max_val_examples) if corpus.val else None
        if val is None and data.val_path:
            raise InputError(f"data.val_path: {data.val_path} holds no examples")
        if val is None and (empty := indexer.places["validation"]) and indexer.version > 1:
            raise InputError(f"data.path: {empty[0]} is its validation data, and holds no examples")
        if val is None and recipe.config.train.patience:
            raise InputError("train.patience needs validation data: set data.val_path or data.val_fraction")
        pins = {"validation_fingerprint": splits.validation_fingerprint(indexer)} if data.val_path else {}
        corpus = replace(corpus, train=corpus.train.sample(data.max_train_examples), val=val)
        plan = plan_for(indexer, corpus.train, recipe.config.train, recipe.config.seed)
        job = Job(recipe, corpus, plan, fingerprint, len(indexer.skipped), pins=pins)
        check_source_of(job, "train.best_metric", recipe.config.train.best_metric)
        return job


def corpus_of(recipe: Recipe[Any, Any], indexer: Indexer) -> Corpus:
    config = recipe.config
    if recipe.mixes or not config.data.sources:
        return recipe.index(indexer)
    each = [type(recipe)(config.model_copy(update={"data": data}), recipe.start) for data in each_source(config.data)]
    found = [one.index(indexer) for one in each]
    for source, corpus in zip(config.data.sources, found, strict=True):
        if asset_hashes(corpus.assets) != asset_hashes(found[0].assets):
            raise InputError(f"data.path: {source.name} needs another model than {config.data.sources[0].name} does")
    return Corpus(*mixed(config.data, [(corpus.train, corpus.val) for corpus in found]), found[0].assets)


def check_source_of(job: Job, key: str, metric: str) -> None:
    """Refuses `val_loss/NAME` for no source of a mixture. A recipe of one's own may give such metrics itself."""
    if job.recipe.mixes and job.config.data.sources and "/" in metric:
        given = [f"val_loss/{name}" for name in (sources_of(job.corpus.val) if job.corpus.val else ()) if name]
        if metric not in given:
            raise InputError(f"{key}: the sources give no {metric}, only {', '.join(['val_loss', *given])}")


def describe(job: Job) -> str:
    corpus, plan = job.corpus, job.plan
    packs = f" in {plan.rows_per_epoch:,} packs, {plan.fill:.1%} full" if plan.fill else ""
    if plan.tokens_per_epoch != corpus.train.total_length():
        packs = f"; by the weights, an epoch has {plan.tokens_per_epoch:,}{packs}"
    return (
        f"{len(corpus.train):,} training examples ({corpus.train.total_length():,} tokens{packs}), "
        f"{len(corpus.val or ()):,} for validation; {job.steps:,} steps"
    )


def describe_sources(job: Job) -> Iterator[str]:
    """A line for each source of a mixture."""
    if isinstance(plan := job.plan, MixturePlan):
        epochs = job.steps / -(-plan.rows_per_epoch // plan.batch_size)
        for (name, source), share, pace in zip(
            sources_of(job.corpus.train).items(), plan.shares, plan.paces, strict=True
        ):
            seen = np.format_float_positional(pace * epochs, 3, fractional=False, trim="-")
            yield f"source {name}: {len(source):,} examples, {share:.1%} of the tokens, seen {seen} times in this run"
