#!/usr/bin/env bash
# Two nodes behind HAProxy on one machine, until Ctrl-C. Usage: run.sh APP [FOLDER]
set -euo pipefail
app=$1 folder=${2:-cellkeep-cluster}
mkdir -p "$folder"
[ -e "$folder/map.json" ] || cp "$(dirname "$0")/map.json" "$folder"
trap 'kill $(jobs -p); wait' EXIT

for node in a b; do
  cellkeep cluster join "$folder/map.json" $node --data "$folder/$node"
  port=$(python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]]["address"].split(":")[-1])' $node <"$folder/map.json")
  cellkeep serve "$app" --data "$folder/$node" --port "$port" &
done
cellkeep cluster haproxy "$folder/map.json" --bind "${BIND:-127.0.0.1:8484}" >"$folder/haproxy.cfg"
haproxy -db -f "$folder/haproxy.cfg" &
wait
