"""Manage mode: chooses each job's next step, and carries it out."""
