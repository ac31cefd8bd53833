"""A job's output, from any kind of site: into a staging folder, and from there to where the job asked for it."""
