"""Train the models of a benchmark: the learning-rate search, cross-entropy and the self-critical stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reporting import write_report

from nbt import NbtError
from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.models.file import load_model
from nbt.runtime.distributed import DistributedContext
from nbt.training.config import TrainConfig, load_config
from nbt.training.run_directory import RunDirectory
from nbt.training.trainer import train_model


def check_run_config(run_path: Path, config: TrainConfig) -> None:
    """Raise NbtError if `run_path` holds a finished run whose settings differ from `config`."""
    run = RunDirectory(run_path)
    if run.is_finished and run.read_config() != config:
        raise NbtError(f"{run_path}: was trained with other settings; delete it, or choose another --work")


@dataclass(frozen=True)
class TrainingRunner:
    """Trains models on one store and split. A finished run with the same settings is reused."""

    store: FeatureStore
    split: Split | None  # None selects the store's own split.
    context: DistributedContext

    def run_training(self, run_path: Path, config: TrainConfig, base_model_path: Path | None = None) -> Path:
        """Train in `run_path`, from `base_model_path` or from scratch, and return the path of the model."""
        check_run_config(run_path, config)
        run = RunDirectory(run_path)
        if not run.is_finished:
            base = load_model(base_model_path) if base_model_path else None
            train_model([self.store], run_path, config, self.context, self.split, base=base)
        return run.model_path

    def run_self_critical(self, base_model_path: Path, config_path: Path, step_count: int) -> Path:
        """Fine-tune a model self-critically, in a run beside its own, and return the path of the new model."""
        base_config = load_model(base_model_path).network.config
        config = load_config(config_path, max_steps=step_count, base=base_config, self_critical=True)
        base_run_path = base_model_path.parent
        run_path = base_run_path.with_name(f"{base_run_path.name}-self-critical")
        return self.run_training(run_path, config, base_model_path)

    def search_learning_rates(
        self, output_directory: Path, config: TrainConfig, learning_rates: Sequence[float], step_count: int
    ) -> dict[float, float]:
        """Train for `step_count` steps at each of `learning_rates`, and return the val CIDEr by rate.

        `output_directory` receives the runs, and the scores as scores.json.
        """
        scores = {}
        for rate in learning_rates:
            trial_config = config.model_copy(update={"learning_rate": rate, "max_steps": step_count, "validations": 1})
            model_path = self.run_training(output_directory / str(rate), trial_config)
            cider = load_model(model_path).history.validation_scores.get("CIDEr")
            if cider is None:
                raise NbtError(f"{model_path}: has no val CIDEr to select a learning rate by; use a larger val split")
            scores[rate] = cider
        write_report(scores, output_directory / "scores.json")
        return scores
