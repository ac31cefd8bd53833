"""The control socket, and what the commands ask through it."""
