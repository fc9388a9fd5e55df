"""From the options, the data and any stored run to a `Plan`."""

from __future__ import annotations

import contextlib
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Iterator, Sequence

from ipu_train.config.option import filled, values_of
from ipu_train.data.discovery import holdout
from ipu_train.data.images.pixel_range import PixelRange
from ipu_train.data.loading import absolute_paths, chosen_transforms, data_folder
from ipu_train.data.pipeline import TrainingStream
from ipu_train.data.splits import ImageData, Split
from ipu_train.errors import UserError
from ipu_train.model import probing
from ipu_train.model.architecture import Architecture
from ipu_train.model.spec import DEFERRED_MOMENTUM, NormLayer
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.results.views import Views
from ipu_train.rewrites.fingerprint import fingerprint
from ipu_train.runs.data_record import digest
from ipu_train.runs.directory import Manifest, RunDirectory
from ipu_train.runtime.base import Devices
from ipu_train.runtime.cluster import Cluster, on_every_worker
from ipu_train.training.model_checks import check_forward_pass
from ipu_train.training.origin import Origin
from ipu_train.training.plan import Finished, Plan
from ipu_train.training.resume import Standing, find_run
from ipu_train.training.run_data import DataFinder, RunData
from ipu_train.training.settings import Settings
from ipu_train.training.sizing import sized, sized_options
from ipu_train.training.timetable import Timetable

log = logging.getLogger(__name__)

_STOCK_MOMENTUM = 0.99
_WEIGHT_SUFFIXES = (".npz", ".h5", ".keras")


@contextlib.contextmanager
def resolve(asked: Settings, recipe_name: str, devices: Devices) -> Iterator[Plan | Finished]:
    """Decides a run, and writes nothing. Its directory stays locked while this is open.

    The chief reads the directory for all workers, which need not see the same file system.
    """
    cluster, finder = devices.cluster, DataFinder(asked.data, asked.scoring.validation)
    if devices.settings.on_ipu and asked.run.training and asked.scoring.patience:
        raise UserError("patience needs validation during training, which IPUs have only after it.")
    from_data = sized_options(asked)
    if from_data:
        origin = on_every_worker(cluster, lambda: Origin.of(asked.model.init_from))
        images = on_every_worker(cluster, lambda: finder.new_split(origin))
        asked = sized(asked, _training_and_choosing(asked, images, None)[0].size)
    with contextlib.ExitStack() as locks:

        def find() -> Standing:
            return find_run(asked, recipe_name, finder, from_data, locks)

        standing = on_every_worker(cluster, find if cluster.is_chief else Standing).shared(cluster)
        if standing.summary is not None:
            yield Finished(standing.directory, standing.summary)
            return
        # Making a variable is an exchange between workers, so all must agree to go on before that.
        plan = on_every_worker(cluster, lambda: _plan(asked, standing, finder, devices))
        _check_same_images(cluster, plan.data)
        yield plan


def architecture_for(
    settings: Settings, classes: Sequence[str], pixel_range: PixelRange | None = None
) -> Architecture:
    model, source = settings.model, settings.data.source
    pixel_norm = model.pixel_norm or source.pixel_norm
    if pixel_norm == "imagenet" and source.shape[-1] == 1:
        pixel_norm = "unit"
    return Architecture(
        model.model_name,
        settings.data.input_shape,
        tuple(classes),
        _deferred_norm(model.norm_layer, settings.runtime.batch.gradient_accumulation_count),
        "none" if model.spec.preprocess else pixel_norm,
        centre_share=settings.data.centre_share,
        parameters=model.parameters,
        pixel_range=pixel_range,
        decodes_directly=True,
        undoes_sigmoid=model.spec.is_users_code,
    )


def _plan(asked: Settings, standing: Standing, finder: DataFinder, devices: Devices) -> Plan:
    settings = filled(asked, standing.inherited).with_defaults()
    _log_unapplied(asked, settings, devices)
    seed, batch, stored = settings.run.seed or 0, settings.runtime.batch, standing.checkpoint
    files, trains = _scored_files(settings), settings.run.training
    start, loaded = None, probing.Loaded()
    if stored and standing.manifest:
        before = Architecture.from_mapping(stored.architecture, "The checkpoint")
        data = finder.for_resumed_run(seed, standing.manifest, standing.record, before.pixel_range)
        now = architecture_for(settings, data.images.classes)
        architecture = replace(before.uncalibrated(), name=now.name, norm_layer=now.norm_layer)
    else:
        source = files[-1] if files else settings.model.init_from
        data = finder.for_new_run(seed, Origin.of(source), trains)
        if settings.model.spec.is_users_code:
            settings, loaded = _suited_to_own_model(settings, data.images.classes)
        architecture = architecture_for(settings, data.images.classes, data.pixel_range)
        if settings.model.init_from and not files:
            start = read_starting_weights(settings.model.init_from, architecture)
            architecture = start.adapt(architecture, asked.model.pixel_norm)
    if architecture.spec.is_users_code and trains:
        check_forward_pass(architecture)
    split, choosing = _training_and_choosing(settings, data.images, standing.manifest)
    if choosing and choosing is not data.images.validation:
        log.info("%d training images are set aside to decide when to stop.", choosing.size)
    timetable = Timetable.of(settings.run, settings.logs, batch.global_batch_size, split.size)
    stream = TrainingStream(
        split,
        len(architecture.classes),
        architecture.preprocessing,
        chosen_transforms(settings.data),
        seed,
        settings.data.shuffle,
        timetable.updates_per_epoch,
        batch.global_batch_size,
    )
    options = values_of(settings)
    if start and asked.model.pixel_norm is None and not architecture.spec.preprocess:
        options["pixel-norm"] = architecture.pixel_norm
    return Plan(
        directory=standing.directory,
        options=options,
        manifest=_manifest(asked, standing, architecture, data),
        table=getattr(settings.data.folders.labels, "csv", None),
        resumed=stored,
        start=start,
        is_pretrained=start is not None or loaded.kernels,
        scored_files=files,
        data=data,
        data_name=settings.data.description,
        stream=stream,
        choosing=choosing,
        views=Views.of_settings(settings.data) if settings.scoring.tta else None,
        architecture=architecture,
        timetable=timetable,
        model=settings.model,
        optimizer=settings.optimizer,
        schedule=settings.schedule,
        scoring=settings.scoring,
        logs=settings.logs,
        runtime=replace(devices.settings, batch=batch),
    )


def _chosen_by(settings: Settings, images: ImageData, stored: Manifest | None) -> str:
    """Which images choose the best checkpoint and the stop. A folder's test images never do."""
    if stored:
        return stored.chosen_by
    if not images.validates_on_test:
        return "validation"
    return "training" if settings.scoring.patience and settings.run.training else "none"


def _training_and_choosing(
    settings: Settings, images: ImageData, stored: Manifest | None
) -> tuple[Split, Split | None]:
    chosen_by = _chosen_by(settings, images, stored)
    if chosen_by == "validation":
        return images.train, images.validation
    training, choosing = images.train, None
    if chosen_by == "training":
        training, choosing = holdout.share_of(images.train, settings.data.validation_share)
    if settings.scoring.patience and settings.run.training and not (choosing and choosing.size):
        raise UserError(
            "patience must not go by the test images, and the run has set no others aside. Leave "
            "it out, or give it to a new run from the start, with a validation-share above 0."
        )
    return training, choosing


def _suited_to_own_model(
    settings: Settings, classes: Sequence[str]
) -> tuple[Settings, probing.Loaded]:
    """Decides the options whose defaults depend on what the user's function builds."""
    model, architecture = settings.model, architecture_for(settings, classes)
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
    asked: Settings, standing: Standing, architecture: Architecture, data: RunData
) -> Manifest:
    """Returns what the run stores as `run.json`. A resumed run keeps the rules it began with."""
    stored = standing.manifest
    return Manifest(
        architecture.to_mapping(),
        training_examples=data.images.train.size,
        data_folder=data_folder(asked.data),
        model_fingerprint=fingerprint(architecture) if architecture.spec.is_users_code else None,
        data_fingerprint=data.fingerprint,
        data_paths=absolute_paths(asked.data),
        run_id=standing.run_id,
        left_unset=sorted({*asked.left_unset, *standing.inherited} - {"seed"}),
        chosen_by=_chosen_by(asked, data.images, stored),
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


def _check_same_images(cluster: Cluster, data: RunData) -> None:
    own = digest([data.record.train.digests.tobytes()])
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
