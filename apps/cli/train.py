"""The commands that produce a model: prepare, train and consensus. The first two also run under torchrun."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nbt import NbtError

from .options import Detector, Device, Entities, Instances, Model, SplitFile, check_output_path, print_message

if TYPE_CHECKING:
    from nbt.data.splits import Split
    from nbt.data.store import FeatureStore
    from nbt.runtime.distributed import DistributedContext

_Stores = Annotated[list[Path], Argument(metavar="STORE.h5...", help="Stores that nbt prepare wrote.")]
_ValIds = Annotated[
    Path | None, Option("--val-ids", metavar="FILE", help="Ids of training records to move to the val split.")
]


def run_prepare(
    annotation_paths: Annotated[
        list[Path],
        Argument(
            metavar="ANNOTATIONS...",
            help="Karpathy's or COCO's JSON; Flickr8k's token file; a CSV, TSV or JSONL of file names and captions; "
            "or a directory with a metadata.jsonl, or with a .txt next to each image.",
        ),
    ],
    output_path: Annotated[Path, Option("--out", metavar="STORE.h5", help="The store to create or resume.")],
    image_directory: Annotated[
        Path | None,
        Option("--images", metavar="DIR", help="The images' directory, at any depth. By default, the annotations'."),
    ] = None,
    instances: Instances = None,
    entities: Entities = None,
    detector: Detector = None,
    encoder: Annotated[
        str | None, Option("--encoder", metavar="NAME", help="Another image encoder, by hub name or directory.")
    ] = None,
    seed: Annotated[int, Option("--seed", help="Determines the split if the annotations have none.")] = 0,
    device: Device = "auto",
) -> None:
    """Extract the features of annotated images into a store."""
    from nbt.data.prepare import prepare_store
    from nbt.data.readers.factory import get_image_directory, read_annotations
    from nbt.models.header import read_extractor_config

    image_directory = image_directory or get_image_directory(annotation_paths[0])
    config = read_extractor_config("default").apply_overrides(detector, encoder)
    with _join_process_group(device) as context:
        records = []
        if context.is_main_process:
            records = read_annotations(annotation_paths, image_directory, instances or (), entities)
        failures = prepare_store(records, image_directory, output_path, config, context, seed)
    for error in failures:
        print_message(str(error))
    if failures:
        raise NbtError(
            f"{output_path}: {len(failures)} images failed and stay annotation-only; fix them and run this again"
        )


def run_train(
    store_paths: _Stores,
    output_directory: Annotated[
        Path, Option("--out", metavar="RUN", help="The directory for the model, its config and its log.")
    ],
    config_path: Annotated[Path | None, Option("--config", metavar="FILE", help="Settings in YAML.")] = None,
    arch: Annotated[
        str | None, Option("--arch", metavar="nbt|updown|transformer", help="By default, the config's.")
    ] = None,
    base_source: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Fine-tune a model file, or 'default' for the shipped one.")
    ] = None,
    self_critical: Annotated[
        bool, Option("--self-critical", help="Run self-critical sequence training on the --from model.")
    ] = False,
    split_file: SplitFile = None,
    max_steps: Annotated[
        int | None, Option("--max-steps", min=1, help="Fit the whole schedule into this many steps.")
    ] = None,
    val_ids: _ValIds = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace another run in RUN once this one is complete.")
    ] = False,
    workers: Annotated[
        int | None,
        Option("--workers", min=0, max=256, help="Data loader processes. By default none on a CPU, up to 8 on a GPU."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Train a model, and write the best one to RUN/model.safetensors."""
    from nbt.models.file import load_model
    from nbt.training.config import load_config
    from nbt.training.run_directory import RunDirectory
    from nbt.training.trainer import train_model

    run = RunDirectory(output_directory)
    if base_source and overwrite and Path(base_source).resolve() == run.model_path.resolve():
        raise NbtError(f"{base_source}: --overwrite would delete the model that --from names; choose another --out")
    if run.is_finished and not overwrite:
        raise NbtError(f"{run.path}: already holds a model; choose another --out, or replace it with --overwrite")
    base = load_model(base_source) if base_source else None
    config = load_config(config_path, arch, max_steps, base.network.config if base else None, self_critical)
    if config.self_critical and not base:
        raise NbtError("self-critical training needs a trained model; name one with --from")
    with _join_process_group(device) as context, _open_stores(store_paths) as stores:
        split = _load_split(stores, split_file, val_ids)
        train_model(stores, run.path, config, context, split, base=base, overwrite=overwrite, workers=workers)


def run_consensus(
    store_paths: _Stores,
    output_path: Annotated[Path, Option("--out", metavar="FILE", help="The new model file.")],
    model: Model = "default",
    include_per_image_data: Annotated[
        bool,
        Option(
            "--include-per-image-data",
            help="Required: allow the new file to hold each training image's feature vector and caption phrases.",
        ),
    ] = False,
    weight: Annotated[
        float, Option("--weight", min=0, max=100, help="The log-probability that one point of expected CIDEr is worth.")
    ] = 0.3,
    split_file: SplitFile = None,
    val_ids: _ValIds = None,
    device: Device = "auto",
) -> None:
    """Add a reranker that selects captions by the consensus of similar training images."""
    if not include_per_image_data:
        raise NbtError(
            "a consensus stores each training image's feature vector and caption phrases in the model file, where "
            "anyone who has the file can read them; add --include-per-image-data to allow that"
        )
    if math.isnan(weight):
        raise NbtError("--weight is nan, expected a number from 0 to 100")
    check_output_path(output_path, [model, split_file, val_ids, *store_paths])

    from nbt.io.files import lock_output
    from nbt.models.file import load_model, save_model
    from nbt.runtime.device import select_device
    from nbt.training.captioning.consensus import fit_consensus

    trained_model = load_model(model)
    trained_model.network.to(select_device(device))
    with _open_stores(store_paths) as stores:
        split = _load_split(stores, split_file, val_ids)
        with lock_output(output_path):
            check_output_path(output_path, [])  # Another process may have written it since the first check.
            save_model(fit_consensus(trained_model, stores, split, weight), output_path)


@contextmanager
def _open_stores(paths: Sequence[Path]) -> Iterator[list["FeatureStore"]]:
    from nbt.data.store import FeatureStore

    with ExitStack() as stack:
        yield [stack.enter_context(FeatureStore(path)) for path in paths]


def _load_split(stores: Sequence["FeatureStore"], split_file: Path | None, val_ids: Path | None) -> "Split":
    from nbt.data.splits import Split, read_split
    from nbt.io.files import read_ids

    records = [record for store in stores for record in store.records]
    split = read_split(split_file) if split_file else Split.from_annotations(records)
    return split.move_to_val(read_ids(val_ids)) if val_ids else split


@contextmanager
def _join_process_group(device: str) -> Iterator["DistributedContext"]:
    """Initialize the launcher's process group, if any. Only the main process logs progress."""
    from nbt.runtime.device import select_device
    from nbt.runtime.distributed import init_distributed

    with init_distributed(select_device(device)) as context:
        if not context.is_main_process:
            logging.getLogger("nbt").setLevel(logging.WARNING)
        yield context
