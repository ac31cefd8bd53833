#!/bin/bash
# Notes each run in the folder CONTROL, waits there for its exit code, and then writes its output.
control=CONTROL
case ${SLURM_JOB_ID:+in}$PWD in
in*/bosco/sandbox/*) site=ssh ;;
in*) site=slurm ;;
*/session/*) site=arc ;;
*) site=$(sed -n 's/^GlobalJobId = "\([a-z]*\)@.*/\1/p' "$_CONDOR_JOB_AD") ;;
esac
mapfile -t earlier < "$control/runs"
run=$((${#earlier[@]} + 1))
shopt -s globstar nullglob
given="$site $(
    printf '<%s>' "$@"
    for name in ${!T_@}; do printf ' %s=%s' "$name" "${!name}"; done
    for file in **/*.in; do printf ' %s:%s' "$file" "$(< "$file")"; done
    printf '%s' ${SLURM_JOB_ID:+" $SLURM_JOB_PARTITION:$SLURM_NTASKS:$SLURM_MEM_PER_NODE:$SLURM_JOB_NAME"}
    printf ' stdin:%s' "$(< /dev/stdin)"
)"
echo "$$ ${given//$'\n'/ }" >> "$control/runs"
exec 9<> "$control/pause"
while [ ! -e "$control/end.$run" ]; do
    [ -d "$control" ] && [ -d "$PWD" ] || exit 99 # On a busy host, A-REX's fork back end kills only its wrapper.
    read -r -t 1 -u 9
done
echo "run $run: $given"
echo "complaint $run" >&2
echo "first $run" > first.dat
echo "second $run" > second.dat
mkdir -p results && echo "third $run" > results/third.dat
ending=$(< "$control/end.$run")
[ "$ending" = signal ] && kill -9 $$
exit "$ending"
