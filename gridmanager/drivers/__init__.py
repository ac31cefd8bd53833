"""One package for each kind of site."""
