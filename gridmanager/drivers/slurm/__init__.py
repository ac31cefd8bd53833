"""Slurm clusters, on this host or over ssh: the jobs of `grid_resource = batch slurm`."""
