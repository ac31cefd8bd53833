#!/bin/bash -p
# Runs whichever of EL9's Pythons is installed now. Under this file's name, it finds the libraries beside it.
for python in @@pythons; do
    if [ -x "/usr/bin/$python" ]; then exec -a "$0" "/usr/bin/$python" "$@"; fi
done
echo "gridmanager needs one of these packages: @@pythons" >&2
exit 127
