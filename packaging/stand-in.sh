#!/bin/sh
# gridmanager was removed while HTCondor's configuration still named its wrapper. This stands in for the wrapper, and
# gives every job to condor_gridmanager. Delete it once the lines from `gridmanager condor-config` are out of force.
for argument do
    shift
    case $argument in
        --stock=*) stock=${argument#--stock=} ;;
        --*=*) ;;
        *) set -- "$@" "$argument" ;;
    esac
done
exec "${stock:?is for the schedd to pass}" "$@"
