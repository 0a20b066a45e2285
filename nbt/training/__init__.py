"""Training: a task-independent trainer, and the tasks that it runs."""
