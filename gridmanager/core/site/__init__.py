"""When to ask one site what, and what its answers mean. `machine.py` is the rule, and the others are its state."""
