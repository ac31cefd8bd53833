"""The local schedd: its queue, its jobs' event logs, and taking its jobs over."""
