"""The training tasks by name. The config key `task` selects one."""

from collections.abc import Callable

from nbt.errors import NbtError
from nbt.training.captioning.cross_entropy import CrossEntropyTask
from nbt.training.captioning.self_critical import SelfCriticalTask
from nbt.training.task import AnyTask, TaskInputs

TASKS: dict[str, Callable[[TaskInputs], AnyTask]] = {
    "cross_entropy": CrossEntropyTask,
    "self_critical": SelfCriticalTask,
}


def create_task(inputs: TaskInputs) -> AnyTask:
    """Build the task that `inputs.config` selects."""
    config = inputs.config
    if config.task_name not in TASKS:
        raise NbtError(f"task is {config.task_name!r}, expected one of {', '.join(TASKS)}")
    if config.self_critical and config.task_name != "self_critical":
        raise NbtError(f"task is {config.task_name!r}, but self-critical training was requested too; choose one")
    return TASKS[config.task_name](inputs)
