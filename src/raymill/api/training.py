"""`raymill train`: decide whether the run may go on, index its data, and hand it to an engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from raymill import folders, storage
from raymill.api.datasets import Datasets
from raymill.api.indexing import describe, describe_sources, index, mapper_for
from raymill.api.loading import final_checkpoint, load_recipe, save_checkpoint, with_start
from raymill.api.signals import stop_requests
from raymill.callbacks import defaults, trackers
from raymill.callbacks.progress_bar import ProgressBar
from raymill.cluster import uses_ray
from raymill.config import Config
from raymill.config.loading import ConfigSource, read_values
from raymill.data.fingerprints import Mapper
from raymill.data.index import VERSION, version_of
from raymill.engine import changes, hardware
from raymill.engine.callback import Callback, Report, broadcast
from raymill.engine.distributed import World
from raymill.engine.job import Host, Job
from raymill.engine.recipe import Recipe
from raymill.errors import Diverged, InputError, blame, status_of
from raymill.reporting.page import write_report
from raymill.run import lock
from raymill.run.checkpoints import Checkpoint
from raymill.run.folder import FINISHED, RunFolder, asset_hashes
from raymill.run.model_card import write_card


def _earlier_fingerprint(
    folder: RunFolder, config: Config, summary: dict[str, Any], state: dict[str, Any]
) -> str | None:
    """Of the run in the folder, which must have this config. None if it has no result and no checkpoint to lose."""
    if state:
        step, train = state["progress"]["step"], state["config"]["train"]
        past = [change for change in train.get("changes", ()) if change["step"] < step]
        to_come = config.train.model_dump(mode="json")["changes"][len(config.train.changes_before(step)) :]
        folder.check_same_config(state["config"] | {"train": train | {"changes": past + to_come}}, config)
        return state["fingerprint"]
    if summary.get("status") in FINISHED:
        folder.check_same_config(load_recipe(folder.config).config.model_dump(mode="json"), config)
        return summary["data_fingerprint"]
    if not Checkpoint.all(folder.checkpoints):
        folder.forget_start()
        storage.delete(folder.assets)
    return None


def _is_done(folder: RunFolder, job: Job, summary: dict[str, Any], state: dict[str, Any], rewind: int | None) -> bool:
    """Whether nothing is left to train. `rewind` is the step of `--from-checkpoint`."""
    finished = summary.get("status") in FINISHED
    reached = summary["steps"] if finished else state["progress"]["step"] if state else 0
    if rewind is not None and finished:
        raise InputError(f"{folder.location} has finished; `model.init_from` starts a new run from its checkpoint")
    if (reached if rewind is None else rewind) > job.steps:
        raise InputError(f"{folder.location} has reached step {reached}, and this config ends at step {job.steps}")
    if finished and (reached == job.steps or summary["status"] != "finished"):
        return True
    if finished and getattr(folder.latest_checkpoint(lambda _: None), "step", None) != reached:
        raise InputError(f"{folder.location} has finished and lacks its last checkpoint; use model.init_from")
    return False


def _complete_results(folder: RunFolder, say: Callable[[str], None]) -> None:
    """Writes again what a finished run has lost."""
    if not folders.is_whole(folder.model):
        checkpoint = final_checkpoint(folder)
        with folders.writing(folder.model) as staging:
            save_checkpoint(folder, checkpoint, staging, exactly=False)
            write_card(staging, load_recipe(folder.config).config, folder.read_summary())
        say(f"{folder.model} was missing, and is written again from the checkpoint of step {checkpoint.step}")
    if not storage.exists(folder / "report.html"):
        write_report(folder)


def _assets_to_keep(
    folder: RunFolder, fresh: str, state: dict[str, Any], say: Callable[[str], None]
) -> tuple[dict[str, str], list[str]]:
    """The hashes of the tokenizer and architecture with which the run began, and the files to take from `fresh`."""
    made, kept = asset_hashes(fresh), asset_hashes(folder.assets)
    # A new run has no assets yet, and one of release 0.1.0 stored no hashes of them.
    wanted: dict[str, str] = state.get("assets") or made | kept
    lacking, damage = [name for name in wanted if kept.get(name) != wanted[name]], folder.damaged_asset(wanted, kept)
    if any(made.get(name) != wanted[name] for name in lacking):
        raise InputError(f"{damage}, and cannot be made again; restore it from a copy")
    if damage and state:
        say(f"{damage}; it is made again")
    return wanted, lacking


def prepare_run(
    recipe: Recipe[Any, Any],
    owner: str,
    say: Callable[[str], None],
    mapper: Mapper,
    rewind: int | None = None,
    version: int = VERSION,
) -> Job | dict[str, Any]:
    """The job for a folder that this process holds, or the summary if its run is finished."""
    with storage.listing_once(recipe.config.output):
        config, folder = recipe.config, RunFolder(recipe.config.output)
        summary, state = folder.read_summary(), folder.newest_state() or {}
        fingerprint = _earlier_fingerprint(folder, config, summary, state)
        version = version_of(fingerprint) if fingerprint else version
        recipe = with_start(recipe, folder, pin=not fingerprint)
        job, indexer = index(recipe, config.data.cache or folder.cache, mapper, version)
        if fingerprint:
            folder.check_same_data(fingerprint, job.fingerprint)
        if rewind is not None and rewind == state.get("went_back_to"):
            say(f"--from-checkpoint: the run has gone back to step {rewind} before, and now goes on from where it is")
            rewind = None
        if _is_done(folder, job, summary, state, rewind):
            _complete_results(folder, say)
            say(f"{folder.location} has finished already")
            return summary
        assets, lacking = _assets_to_keep(folder, job.corpus.assets, state, say)
        if rewind is not None:
            with blame("--from-checkpoint"):
                Checkpoint.of(folder.checkpoints, rewind).verify()
            folder.drop_checkpoints_after(rewind)
        for notice in (*indexer.all_notices(), describe(job), *describe_sources(job)):
            say(notice)
        folder.keep_model()
        folder.write_summary({"status": "running"})
        folder.write_config(config)
        storage.write_json(folder.data_files, indexer.places | {"bad records": indexer.skipped})
        for name in lacking:  # after the summary, without which the folder would not count as a run
            storage.copy_file(storage.join(job.corpus.assets, name), storage.join(folder.assets, name))
        pins = {"assets": assets, "went_back_to": state.get("went_back_to") if rewind is None else rewind}
        return replace(job, corpus=replace(job.corpus, assets=folder.assets), owner=owner, pins=job.pins | pins)


@contextmanager
def recording_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(OSError, InputError):
            if (summary := folder.read_summary()).get("status") == "running":
                folder.write_summary(summary | {"status": status_of(error), "error": str(error)})
                if isinstance(error, Diverged):
                    write_report(folder)
        raise


def _load(
    config: ConfigSource, overrides: Sequence[str], datasets: Mapping[str, Any] | None
) -> tuple[Recipe[Any, Any], Datasets]:
    values = read_values(config, overrides)
    given = Datasets.into(values, datasets)
    return load_recipe(values), given


def _train(
    recipe: Recipe[Any, Any],
    datasets: Datasets,
    callbacks: Sequence[Callback],
    rewind: int | None = None,
    run_config: Any = None,
) -> Any:
    """The summary, or with Ray Train's `run_config` its `Result`."""
    config, folder = recipe.config, RunFolder(recipe.config.output)
    folder.check_free_or_run()
    trackers.check_installed(config)
    callbacks, on_ray = defaults.of_user(config, callbacks), uses_ray(config.scale) or bool(run_config)
    in_workers = defaults.around(defaults.for_workers(callbacks, copied=on_ray))
    with ExitStack() as stack:
        display, mapper = stack.enter_context(closing(ProgressBar())), mapper_for(config, stack)
        owner = stack.enter_context(lock.own(folder.location))
        datasets.store(config, display.say)
        stack.enter_context(storage.listing_once())  # a worker in this process goes on with it
        job = prepare_run(recipe, owner, display.say, mapper, rewind)
        if on_ray:
            storage.end_listing()
        if not isinstance(job, Job):
            return _finished_result(folder, run_config) if run_config else job
        with recording_failure(folder), trackers.Trackers(job.config, display.say) as tracking:
            job, report = replace(job, callbacks=in_workers), partial(broadcast, [display, tracking, *callbacks])
            outcome = _run_on_ray(job, report, run_config) if on_ray else _run_here(job, report)
        write_report(folder)
        return outcome


def _run_here(job: Job, report: Callable[[Report], None]) -> dict[str, Any] | None:
    with stop_requests() as stopping:
        return changes.train(job, Host(World(hardware.local_device(job.config.scale.device)), report, stopping.is_set))


def _run_on_ray(job: Job, report: Callable[[Report], None], run_config: Any) -> Any:
    from raymill.cluster import resources, session, training

    scale = job.config.scale
    with session.connect(scale.workers) as ray, stop_requests() as stopping:
        driver = training.Driver(job, ray, resources.place(scale, ray), report, stopping.is_set, run_config=run_config)
        summary = driver.train()
        return driver.result if run_config else summary


def _finished_result(folder: RunFolder, run_config: Any) -> Any:
    from raymill.cluster import session, trainer, training

    with session.connect():
        return training.in_thread(partial(trainer.finished_result, folder, run_config)).result()


def train(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    datasets: Mapping[str, Any] | None = None,
    from_checkpoint: int | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Trains, or resumes, the run that a config file or mapping describes. Returns its summary.

    `overrides` are `key=value` strings. `datasets` has Ray Datasets under `train` and `val`, in place of `data.path`
    and `data.val_path`. `from_checkpoint` is the step of a checkpoint to go back to.
    """
    return _train(*_load(config, overrides, datasets), callbacks, from_checkpoint)


def torch_trainer(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    datasets: Mapping[str, Any] | None = None,
    run_config: Any = None,
    *,
    callbacks: Sequence[Callback] = (),
) -> Any:
    """The same run as a `TorchTrainer` with Ray Train's `run_config`. Its `fit()` gives Ray's `Result`."""
    from raymill.cluster.trainer import Trainer

    recipe, given = _load(config, overrides, datasets)
    return Trainer(partial(_train, recipe, given, callbacks, None), recipe.config, run_config)
