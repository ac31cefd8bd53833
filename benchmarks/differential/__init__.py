"""Runs whole lives of jobs through condor_gridmanager and through the service, and compares the results."""
