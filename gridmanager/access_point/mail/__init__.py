"""The mail that a job's `notification` asks for, which the bindings can't send."""
