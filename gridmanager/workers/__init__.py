"""The child processes in which every call to a schedd or a site runs."""
