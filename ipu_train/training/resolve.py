"""From the options, the data and any stored run to a `Plan`."""

from __future__ import annotations

import contextlib
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Callable, Collection, Iterator, Optional, Sequence

from ipu_train.config.option import filled, values_of
from ipu_train.data import holdout
from ipu_train.data.discovery.names import TEST
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.data.images.pixel_range import PixelRange, warn_of_lost_levels
from ipu_train.data.loading import absolute_paths, chosen_transforms, data_folder, measured_range
from ipu_train.data.overview import overview
from ipu_train.data.pipeline import TrainingStream
from ipu_train.digests import digest
from ipu_train.errors import UserError
from ipu_train.model import probing
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import AUTO
from ipu_train.model.settings import OF_ONE_NETWORK
from ipu_train.model.spec import DEFERRED_MOMENTUM, PUBLISHED, NormLayer
from ipu_train.model.starting.fitting import StartingWeights
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.results.views import Views
from ipu_train.rewrites.fingerprint import fingerprint
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.runtime.base import Devices
from ipu_train.runtime.cluster import Cluster, on_every_worker
from ipu_train.tasks import DEFAULT_TASK, Task
from ipu_train.training.calibration import calibration_images
from ipu_train.training.model_checks import check_forward_pass
from ipu_train.training.origin import Origin
from ipu_train.training.plan import Finished, Plan
from ipu_train.training.resume import ResumeState, find_run
from ipu_train.training.run_data import DataFinder, RunData, overlap_and_warnings
from ipu_train.training.settings import Settings
from ipu_train.training.sizing import sized
from ipu_train.training.task_options import suited_to_task
from ipu_train.training.timetable import Timetable

log = logging.getLogger(__name__)

_STOCK_MOMENTUM = 0.99
_WEIGHT_SUFFIXES = (".npz", ".h5", ".keras")

#: Gives the height and width that suit the training images better than the architecture's, if any.
ShapeChooser = Callable[[Settings, Architecture, Examples], Optional[Sequence[int]]]


@contextlib.contextmanager
def resolve(
    asked: Settings,
    recipe_name: str,
    flags: Collection[str],
    devices: Devices,
    choose_shape: ShapeChooser,
) -> Iterator[Plan | Finished]:
    """Decides a run, and writes nothing. Its directory stays locked while this is open.

    The chief reads the directory for all workers, which need not see the same file system.
    """
    cluster = devices.cluster
    finder = DataFinder(asked)
    if devices.settings.on_ipu and asked.run.training and asked.scoring.patience:
        raise UserError("patience needs validation during training, which IPUs have only after it.")
    _check_stage_options(asked, flags)
    with contextlib.ExitStack() as locks:

        def find() -> ResumeState:
            return find_run(asked, recipe_name, finder, locks)

        state = on_every_worker(cluster, find if cluster.is_chief else ResumeState).shared(cluster)
        if state.summary is not None:
            yield Finished(state.directory, state.summary)
            return
        # Making a variable is an exchange between workers, so all must agree to go on before that.
        plan = on_every_worker(
            cluster, lambda: _plan(asked, flags, state, finder, devices, choose_shape)
        )
        _check_same_images(cluster, plan)
        yield plan


def architecture_for(
    settings: Settings,
    classes: Sequence[str],
    pixel_range: PixelRange | None = None,
    task: Task = DEFAULT_TASK,
) -> Architecture:
    model = settings.model
    source = settings.data.source
    pixel_norm = model.pixel_norm or source.pixel_norm
    if pixel_norm == "imagenet" and source.shape[-1] == 1:
        pixel_norm = "unit"
    return Architecture(
        model.spec.name if model.model_name == AUTO else model.model_name,
        settings.data.input_shape,
        tuple(classes),
        _deferred_norm(model.norm_layer, settings.runtime.batch.gradient_accumulation_count),
        "none" if model.spec.preprocess else pixel_norm,
        centre_share=settings.data.centre_share,
        parameters=model.parameters,
        pixel_range=pixel_range,
        undoes_sigmoid=model.spec.is_users_code,
        task=task,
    )


def _plan(
    asked: Settings,
    flags: Collection[str],
    state: ResumeState,
    finder: DataFinder,
    devices: Devices,
    choose_shape: ShapeChooser,
) -> Plan:
    settings = filled(asked, state.inherited).with_defaults()
    _log_unapplied(asked, settings, devices)
    seed = settings.run.seed or 0
    files = _scored_files(settings)
    start = None
    loaded = probing.Loaded()
    if state.checkpoint and state.manifest:
        data = finder.for_resumed_run(seed, state.directory, state.manifest, state.record)
        before = Architecture.from_mapping(state.checkpoint.architecture, "The checkpoint")
        now = architecture_for(settings, data.examples.classes)
        name = now.name if now.spec.is_users_code else before.name  # The code may have moved.
        architecture = replace(before.uncalibrated(), name=name, norm_layer=now.norm_layer)
        settings = _sized(settings, data.examples)
    else:
        origin = Origin.of(files[-1] if files else settings.model.init_from)
        data = finder.for_new_run(seed, origin, state.record)
        shape = _fitted_shape(settings, origin, data.examples, choose_shape)
        if shape:
            shaped = replace(settings.data, image_size="{}x{}".format(*shape))
            settings = replace(settings, data=shaped)
            finder.reshape(shaped)
            data = finder.for_new_run(seed, origin, state.record)
        settings = _sized(settings, data.examples)
        task = data.examples.task.for_targets((data.examples.train or data.examples).targets)
        task = task.in_units(data.examples.provenance.units, data.examples.classes)
        if settings.model.spec.is_users_code:
            settings, loaded = _suited_to_own_model(settings, data.examples.classes, task)
        pixel_range = _pixel_range(settings, data.examples, origin)
        architecture = architecture_for(settings, data.examples.classes, pixel_range, task)
        architecture = _with_network_of(origin, architecture, settings)
        if settings.model.init_from and not files:
            start = read_starting_weights(settings.model.init_from, architecture)
            architecture = start.adapt(architecture, asked.model.pixel_norm)
    examples = data.examples
    batch = settings.runtime.batch
    applied = suited_to_task(settings, architecture.task, flags)
    overlap, warnings = _log_data(settings, data, architecture.pixel_range)
    if architecture.spec.is_users_code and settings.run.training:
        check_forward_pass(architecture)
    chosen_by = state.manifest.chosen_by if state.manifest else _chosen_by(examples)
    timetable = Timetable.of(
        settings.run, settings.logs, batch.global_batch_size, len(examples.train)
    )
    stream = TrainingStream(
        examples.train,
        len(architecture.classes),
        architecture.preprocessing,
        chosen_transforms(settings.data),
        seed,
        settings.data.shuffle,
        timetable.updates_per_epoch,
        batch.global_batch_size,
    )
    options = {**values_of(settings), "task": architecture.task.name}
    options["image-size"] = asked.data.image_size  # The architecture stores a fitted shape.
    if start and asked.model.pixel_norm is None and not architecture.spec.preprocess:
        options["pixel-norm"] = architecture.pixel_norm
    return Plan(
        directory=state.directory,
        options=options,
        manifest=_manifest(asked, state, architecture, data, chosen_by, start),
        table=getattr(settings.data.folders.labels, "csv", None),
        resumed=state.checkpoint,
        start=start,
        is_pretrained=start is not None or loaded.kernels,
        scored_files=files,
        examples=examples,
        record=data.record,
        overlap=overlap,
        warnings=warnings,
        data_name=settings.data.description,
        stream=stream,
        spared=calibration_images(examples.train),
        selection=_selection(settings, examples, chosen_by),
        views=Views.of_settings(settings.data) if settings.scoring.tta else None,
        architecture=architecture,
        timetable=timetable,
        model=settings.model,
        optimizer=settings.optimizer,
        schedule=settings.schedule,
        scoring=applied.scoring,
        logs=settings.logs,
        runtime=replace(devices.settings, batch=batch, loss=applied.runtime.loss),
    )


def _check_stage_options(asked: Settings, flags: Collection[str]) -> None:
    given = sorted(OF_ONE_NETWORK.intersection(flags))
    has_effort = asked.model.searches or (asked.model.effort and "effort" in flags)
    if given and (has_effort or asked.model.distill):
        option = "distill" if asked.model.distill else f"effort {asked.model.effort}"
        raise UserError(
            f"{option} decides how each of its networks is trained, so leave out "
            f"{', '.join(given)}. To train one network your way, leave out --{option.split()[0]}."
        )


def _with_network_of(
    origin: Origin, architecture: Architecture, settings: Settings
) -> Architecture:
    """Under `model-name: auto`, takes the network of the run whose weights are given."""
    if settings.model.model_name != AUTO or origin.architecture is None:
        return architecture
    stored = Architecture.from_mapping(origin.architecture, origin.source)
    if stored.spec.is_users_code:
        raise UserError(
            f"{origin.source} holds a model of your own. If you trust its code, name it again: "
            f"--model-name {stored.name}"
        )
    return architecture.with_network_of(stored)


def _fitted_shape(
    settings: Settings, origin: Origin, examples: Examples, choose_shape: ShapeChooser
) -> Sequence[int] | None:
    """The height and width that `fit-shape` takes in place of `image-size`, if any."""
    model = settings.model
    usual_size = settings.data.input_shape[:2]
    if not settings.data.fit_shape:
        return None
    if origin.architecture:  # A run's weights keep the shape that they were trained in.
        height, width, _ = origin.architecture["input_shape"]
        is_kept = height != width or model.model_name == AUTO
        return (height, width) if is_kept and (height, width) != usual_size else None
    if not (settings.run.training and model.init_from in PUBLISHED):
        return None
    task = examples.task.for_targets(examples.train.targets)
    pixel_range = _pixel_range(settings, examples, origin)
    usual = architecture_for(settings, examples.classes, pixel_range, task)
    return choose_shape(settings, usual, examples.train)


def _sized(settings: Settings, examples: Examples) -> Settings:
    decided = sized(settings, len(examples.train))
    size = decided.runtime.batch.micro_batch_size
    if size != settings.runtime.batch.micro_batch_size:
        log.info("With only %d training images, micro-batch-size is %d.", len(examples.train), size)
    return decided


def _pixel_range(settings: Settings, examples: Examples, origin: Origin) -> PixelRange | None:
    if origin.is_ours and not settings.run.training:
        return origin.pixel_range
    return measured_range(settings.data, examples, origin.pixel_range)


def _log_data(
    settings: Settings, data: RunData, pixel_range: PixelRange | None
) -> tuple[int | None, list[str]]:
    """Logs an overview of the data, and returns its `overlap_and_warnings`."""
    examples = data.examples
    if settings.scoring.validation:
        holdout.check_scorable(examples, settings.data.dataset_path)
    warn_of_lost_levels(examples.levels(), pixel_range)
    if not examples.images.is_synthetic:
        for line in overview(examples, pixel_range):
            log.info("%s", line)
    overlap, warnings = overlap_and_warnings(examples, data.record.lineage, settings.data)
    for warning in warnings:
        log.warning("%s", warning)
    return overlap, warnings


def _chosen_by(examples: Examples) -> str:
    """Names the split that picks the best checkpoint and the early stop. It is never `TEST`."""
    if examples.scored_split != TEST:
        return "validation"
    return "training" if SELECTION in examples.provenance.sources else "none"


def _selection(settings: Settings, examples: Examples, chosen_by: str) -> Examples | None:
    if chosen_by == "validation":
        return examples.validation
    selection = examples.of_split(SELECTION)
    if settings.scoring.patience and settings.run.training and not len(selection):
        raise UserError(
            "patience must not go by the test images, and the run has set no others aside. Leave "
            "it out, or give it to a new run from the start, with a validation-share above 0."
        )
    return selection if len(selection) else None


def _suited_to_own_model(
    settings: Settings, classes: Sequence[str], task: Task
) -> tuple[Settings, probing.Loaded]:
    """Decides the options whose defaults depend on what the user's function builds."""
    model = settings.model
    architecture = architecture_for(settings, classes, task=task)
    adapts = model.fit_head and not model.init_from
    loaded = probing.loaded_by(architecture) if adapts else probing.Loaded()
    expected = probing.expected_pixel_norm(architecture) if model.pixel_norm != "none" else None
    if expected and model.pixel_norm is None:
        log.info("%s does its own preprocessing, so pixel-norm is %s.", model.model_name, expected)
    elif expected == "none":
        log.warning("%s seems to scale its own pixels: leave pixel-norm out.", model.model_name)
    found = {
        "pixel-norm": expected or settings.data.source.pixel_norm,
        "freeze-batch-norm": loaded.statistics,
    }
    return filled(settings, found), loaded


def _manifest(
    asked: Settings,
    state: ResumeState,
    architecture: Architecture,
    data: RunData,
    chosen_by: str,
    start: StartingWeights | None,
) -> Manifest:
    """Returns what the run stores as `run.json`. A resumed run keeps the rules it began with."""
    stored = state.manifest
    stored_weights = stored.published_weights if stored else None
    return Manifest(
        architecture.to_mapping(),
        training_examples=len(data.examples.train),
        data_folder=data_folder(asked.data),
        model_fingerprint=fingerprint(architecture) if architecture.spec.is_users_code else None,
        data_fingerprint=data.fingerprint,
        data_paths=absolute_paths(asked.data),
        run_id=state.run_id,
        left_unset=sorted({*asked.left_unset, *state.inherited} - {"seed"}),
        chosen_by=chosen_by,
        generation=state.generation,
        published_weights=start.version if start else stored_weights,
        began_in_format=stored.began_in_format if stored else None,
        recalibrates_checkpoints=stored.recalibrates_checkpoints if stored else True,
    )


def _log_unapplied(asked: Settings, decided: Settings, devices: Devices) -> None:
    model = asked.model
    if asked.data.synthetic_data == "ipu" and not devices.settings.on_ipu:
        log.info("Without an IPU, synthetic data is made on the host.")
    if model.spec.preprocess and model.pixel_norm not in (None, asked.data.source.pixel_norm):
        log.info("pixel-norm is not applied: %s has its own preprocessing.", model.model_name)
    given, usual, values = map(values_of, (asked.data, Settings().data, decided.data))
    for name, switch in (("min-crop-area", "random-crop"), ("alternate-flips", "flip")):
        if given[name] != usual[name] and given[switch] is None and not values[switch]:
            log.warning("%s has no effect on this data unless you add --%s.", name, switch)


def _scored_files(settings: Settings) -> list[Path]:
    given = settings.scoring.checkpoint_input_dir
    if settings.run.training or not given:
        return []
    folder = Path(given).expanduser()
    if RunDirectory(folder).holds_run:
        folder = RunDirectory(folder).checkpoints
    paths = [x for x in folder.glob("[!.]*") if x.suffix in _WEIGHT_SUFFIXES and x.is_file()]
    if not paths:
        raise UserError(
            f"checkpoint-input-dir {folder} holds no {', '.join(_WEIGHT_SUFFIXES)} file."
        )
    # epoch_10.h5 comes after epoch_9.h5.
    return sorted(
        paths, key=lambda x: ([float(n) for n in re.findall(r"\d+(?:\.\d+)?", x.stem)], x)
    )


def _check_same_images(cluster: Cluster, plan: Plan) -> None:
    shape = str(plan.architecture.input_shape).encode()
    own = digest([plan.examples.train.digests.tobytes(), shape])
    if cluster.any(cluster.share(own) != own):
        raise UserError(
            "The workers have different training images. Give each a copy of the same data."
        )


def _deferred_norm(norm: NormLayer, accumulation_count: int) -> NormLayer:
    if norm["name"] == "group_norm":
        return norm
    if norm["name"] == "batch_norm":
        # The stock layer takes a momentum step on each micro-batch.
        momentum = norm.get("momentum", _STOCK_MOMENTUM) ** accumulation_count
    else:
        momentum = norm.get("momentum", DEFERRED_MOMENTUM)
    return {"name": "custom_batch_norm", "momentum": momentum}
