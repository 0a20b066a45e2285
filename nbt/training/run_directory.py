"""The files of a training run: its config, log and best model, and the checkpoint from which it resumes."""

import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from nbt.errors import NbtError
from nbt.io.files import lock_output, write_atomically
from nbt.training.config import TrainConfig, load_config

logger = logging.getLogger(__name__)

REPLACEMENT_DIRECTORY = "nbt-replacement"

_REMEDY = "use a new output directory, or enable overwriting"


@dataclass
class TrainingProgress:
    """How far a run is.

    Attributes:
        log: The lines of log.jsonl: a description of the inputs, then one entry per validation.
        losses: The loss of each step since the last validation.
    """

    log: list[dict[str, Any]]
    losses: list[float] = field(default_factory=list)

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return int(self.log[-1].get("step", 0)) + len(self.losses)

    @property
    def mean_loss(self) -> float:
        return fmean(self.losses)

    def get_scores(self, metric: str) -> list[float]:
        """Return the value of `metric` at each validation so far."""
        return [entry["val"][metric] for entry in self.log[1:]]

    def add_validation(self, scores: dict[str, Any]) -> None:
        self.log.append({"step": self.step, "loss": self.mean_loss, "val": scores})
        self.losses = []


class TrainingState(NamedTuple):
    """The objects whose tensors a checkpoint holds."""

    model: torch.nn.Module
    optimizers: Sequence[torch.optim.Optimizer]

    def list_parameters(self) -> list[tuple[torch.optim.Optimizer, torch.Tensor]]:
        """Return each parameter with its optimizer. A checkpoint identifies parameters by their index in this list."""
        parameters = []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                parameters += [(optimizer, parameter) for parameter in group["params"]]
        return parameters


class RunDirectory:
    """The directory of one run. The run is unfinished while it has a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / "model.safetensors"
        self.config_path = path / "config.yaml"
        self.log_path = path / "log.jsonl"
        self.checkpoint_path = path / "checkpoint.safetensors"
        self.tensorboard_path = path / "tensorboard"

    @property
    def is_finished(self) -> bool:
        return self.model_path.exists() and not self.checkpoint_path.exists()

    def read_config(self) -> TrainConfig:
        return load_config(self.config_path)

    def check_unfinished(self) -> None:
        if self.is_finished:
            raise NbtError(f"{self.path}: already holds a model; {_REMEDY}")

    @contextmanager
    def open_run(
        self, config: TrainConfig, inputs: dict[str, Any], state: TrainingState, overwrite: bool
    ) -> Iterator["RunDirectory"]:
        """Lock this directory, and yield a directory that has a checkpoint for `config` and `inputs`.

        That is this directory, unless it holds another run and `overwrite` is true. The new run then stays in a
        subdirectory until the block succeeds, so a failure leaves the old model next to its own config and log.

        Args:
            inputs: A description of the data. It is the log's first line, and must be equal for a run to resume.
            state: The initial state, which is saved if no checkpoint can be resumed.
        """
        with lock_output(self.model_path):
            run = self._select_directory(config, inputs, overwrite)
            run._remove_temporary_files()
            if not run.checkpoint_path.exists():
                with write_atomically(run.config_path) as temporary_path:
                    temporary_path.write_bytes(_serialize_config(config))
                run.save_checkpoint(state, TrainingProgress([inputs]))
            yield run
            if run is self:
                self.checkpoint_path.unlink()
            else:
                self._replace_files(run)

    def save_checkpoint(self, state: TrainingState, progress: TrainingProgress) -> None:
        """Write the checkpoint and the log."""
        tensors = {f"model/{name}": tensor for name, tensor in state.model.state_dict().items()}
        for index, (optimizer, parameter) in enumerate(state.list_parameters()):
            tensors |= {f"{index}/{name}": tensor for name, tensor in optimizer.state[parameter].items()}
        metadata = {"log": json.dumps(progress.log), "losses": json.dumps(progress.losses)}
        with write_atomically(self.checkpoint_path) as temporary_path:
            # safetensors' save_file would hide a full disk behind its own error type and temporary file.
            temporary_path.write_bytes(save(tensors, metadata))
        with write_atomically(self.log_path) as temporary_path:
            temporary_path.write_text("".join(json.dumps(entry) + "\n" for entry in progress.log))

    def read_progress(self) -> TrainingProgress:
        with self._open_checkpoint() as file:
            return TrainingProgress(json.loads(file.metadata()["log"]), json.loads(file.metadata()["losses"]))

    def restore_checkpoint(self, state: TrainingState) -> None:
        """Load the checkpoint's tensors into `state`."""
        groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        with self._open_checkpoint() as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                group, name = key.split("/", 1)
                groups[group][name] = file.get_tensor(key)
            state.model.load_state_dict(groups["model"])
        for index, (optimizer, parameter) in enumerate(state.list_parameters()):
            tensors = groups[str(index)]
            optimizer.state[parameter] = {name: tensor.to(parameter.device) for name, tensor in tensors.items()}

    @property
    def _file_paths(self) -> list[Path]:
        return [self.checkpoint_path, self.model_path, self.config_path, self.log_path]

    @contextmanager
    def _open_checkpoint(self) -> Iterator[Any]:
        try:
            with safe_open(self.checkpoint_path, "pt") as file:
                yield file
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise NbtError(f"{self.checkpoint_path}: damaged, or from another release; {_REMEDY}") from error

    def _select_directory(self, config: TrainConfig, inputs: dict[str, Any], overwrite: bool) -> "RunDirectory":
        try:
            self._check_usable(config, inputs)
        except NbtError:
            if not overwrite:
                raise
        else:
            return self
        replacement = RunDirectory(self.path / REPLACEMENT_DIRECTORY)
        logger.info("The new run is in %s until it finishes and replaces the old one", replacement.path)
        try:
            replacement._check_usable(config, inputs)
        except NbtError:
            replacement._remove_files()
        return replacement

    def _check_usable(self, config: TrainConfig, inputs: dict[str, Any]) -> None:
        """Raise NbtError unless the run can resume here, or start here without overwriting a file."""
        self.check_unfinished()
        if self.checkpoint_path.exists():
            if self.read_progress().log[0] != inputs or self.read_config() != config:
                raise NbtError(f"{self.path}: holds an unfinished run of other data or settings; {_REMEDY}")
            return
        has_other_config = self.config_path.exists() and self.config_path.read_bytes() != _serialize_config(config)
        if has_other_config or self.log_path.exists():
            raise NbtError(f"{self.path}: a run would overwrite its config.yaml or log.jsonl; {_REMEDY}")

    def _replace_files(self, source: "RunDirectory") -> None:
        """Take over the complete run in `source`, which stays resumable until all its files are here."""
        with ExitStack() as stack:  # All copies are complete before the first rename, which is the model's.
            for target_path in (self.log_path, self.config_path, self.model_path):
                temporary_path = stack.enter_context(write_atomically(target_path))
                shutil.copyfile(source.path / target_path.name, temporary_path)
            self.checkpoint_path.unlink(missing_ok=True)
        shutil.rmtree(self.tensorboard_path, ignore_errors=True)
        shutil.move(source.tensorboard_path, self.tensorboard_path)
        source._remove_files()

    def _remove_files(self) -> None:
        """Remove the run's own files, and the directory if nothing else is in it."""
        for path in self._file_paths:
            path.unlink(missing_ok=True)
        self._remove_temporary_files()
        shutil.rmtree(self.tensorboard_path, ignore_errors=True)
        with suppress(OSError):
            self.path.rmdir()

    def _remove_temporary_files(self) -> None:
        """Remove what `write_atomically` left behind in a killed process."""
        for path in self._file_paths:
            for temporary_path in self.path.glob(f".{'[0-9a-f]' * 8}.{path.name}"):
                temporary_path.unlink()


def _serialize_config(config: TrainConfig) -> bytes:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False).encode()
