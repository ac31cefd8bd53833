#!/bin/sh
# Signs the ledger with the remote copy that it runs as. The job's first FAILURES copies exit with 3.
# Given a file in place of SECONDS, it runs until that exists. Its result repeats the ballast BALLASTS times.
ledger=$1 name=$2 failures=$3 seconds=$4 ballasts=$5
copy=arc@${PWD##*/}
case ${SLURM_JOB_ID:+in}$PWD in
    in*/bosco/sandbox/*) copy=ssh@$SLURM_JOB_ID ;;
    in*) copy=slurm@$SLURM_JOB_ID ;;
esac
[ -z "$_CONDOR_JOB_AD" ] || copy=$(sed -n 's/^GlobalJobId = "\(.*\)"$/\1/p' "$_CONDOR_JOB_AD")
echo "$name $copy" >> "$ledger"
copies=$(grep "^$name " "$ledger" | sort -u | wc -l)
case $seconds in
    /*) until [ -e "$seconds" ]; do sleep 1; done ;;
    *) sleep "$seconds" ;;
esac
echo "$name $copy"
echo "$name $copy" | cat - $(yes ballast | head -n "$ballasts") > "$name.result"
echo "$copy" >> "$ledger.ends"
[ "$copies" -gt "$failures" ] || exit 3
