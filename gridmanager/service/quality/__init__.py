"""Whether sites run our jobs, and which of them get more: outcomes, verdicts, downtimes and limits."""
