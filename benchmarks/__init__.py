"""Measurements on real pools. They are not part of the package, and not run by CI at full size."""
