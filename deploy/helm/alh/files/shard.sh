# One pod of a sharded soak: starts its shard, or resumes it after a restart. Shard 0 then merges them all.
# Its arguments are alh's. FOLDER is the job's, on a disk that every pod shares; SHARD counts from 0 to SHARDS - 1.
command=$1
shift
again=75 # no verdict yet, so Kubernetes is to start another pod

finished() {
  [ -e "$FOLDER/shard-$1/run.sqlite" ] && [ ! -e "$FOLDER/shard-$1/resume.json" ]
}

if ! finished "$SHARD"; then
  if [ -e "$FOLDER/shard-$SHARD/run.sqlite" ]; then start=--resume; else start=--out; fi
  alh "$command" "$start=$FOLDER/shard-$SHARD" "--shard=$SHARD/$SHARDS" "--wait-for=$FOLDER/shard-0" "$@" &
  soak=$!
  trap 'kill "$soak"; wait "$soak"; exit "$again"' TERM
  wait "$soak"
  [ $? -eq 2 ] && exit 2 # wrong usage, which another pod would only repeat
  finished "$SHARD" || exit "$again"
fi
[ "$SHARD" -eq 0 ] || exit 0

trap 'exit "$again"' TERM
shard=1
while [ "$shard" -lt "$SHARDS" ]; do
  if finished "$shard"; then shard=$((shard + 1)); else sleep 1; fi
done
exec alh analyze "$FOLDER"/shard-* --json "--html=$FOLDER/report.html" "--junit=$FOLDER/junit.xml"
