# dist guard: ends a job's processes once its launcher is gone.
# Input: the id in the job's mark, each process group's id, then an empty line or the end.
trap '' HUP INT QUIT TERM
# A launcher killed before it sent the mark has started nothing, and an empty
# mark would match everybody.
read -r id && [ ${#id} = 32 ] || exit
mark=DIST_TREE_$id
pids=none groups=
while read -r pid && [ "$pid" ]; do
    pids="$pids|$pid" groups="$groups -$pid"
done

# Stops what belongs to the job until nothing new turns up, so that nothing
# forks or is orphaned unseen, then kills it all.
sweep() {
    found= new=yes rounds=0
    while [ "$new" ] && [ $rounds -lt 50 ]; do
        new= rounds=$((rounds + 1))
        for file in $(LC_ALL=C grep -lsE "$mark=|^(PPid|NSpgid):.($pids)([^0-9]|\$)" $1); do
            pid=${file#/proc/} pid=${pid%/*}
            case "$pids|" in *"|$pid|"*) ;; *) pids="$pids|$pid" new="$new $pid" ;; esac
        done
        [ "$new" ] && kill -s STOP $new
        found="$found$new"
    done
    kill -s KILL -- $groups $found
}

# /proc may be missing, or show another namespace's process ids.
if read -r self rest </proc/self/stat && [ "$self" = $$ ]; then
    kill -s STOP -- $groups
    # Relatives go first: reading an environment can block on a process stuck in a driver.
    sweep '/proc/[0-9]*/status'
    sweep '/proc/[0-9]*/environ /proc/[0-9]*/status'
else
    kill -s KILL -- $groups
fi
