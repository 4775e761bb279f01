"""Which of a task's rival algorithms a model runs, and where."""
