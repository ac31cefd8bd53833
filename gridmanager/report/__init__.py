"""Where events go: the log, the history, hooks and metrics."""
