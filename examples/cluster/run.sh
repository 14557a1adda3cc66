#!/usr/bin/env bash
# Postgres and three nodes on this machine, until Ctrl-C. Usage: run.sh [APP [FOLDER]]
# It needs Postgres's server programs, and cellkeep with the extra `postgres`.
set -euo pipefail
app=${1:-$(dirname "$0")/app.py} folder=${2:-cellkeep-cluster} port=${PORT:-8484}
PATH=$PATH$(printf ':%s' /usr/lib/postgresql/*/bin)
command -v initdb >/dev/null || { echo "This needs Postgres: initdb is not on the PATH." >&2; exit 1; }

mkdir -p "$folder/postgres"
folder=$(cd "$folder" && pwd) as_owner=()
if ((EUID == 0)); then # Postgres refuses to run as root.
  chown nobody "$folder/postgres"
  as_owner=(runuser -u nobody --)
fi
in_postgres() { (cd "$folder/postgres" && ${as_owner[@]+"${as_owner[@]}"} "$@"); }

# It listens only on a socket in a private folder, so it needs no password.
sockets=$(in_postgres mktemp -d /tmp/cellkeep-postgres.XXXXXX)
[ -d "$folder/postgres/db" ] || in_postgres initdb -D db -U cellkeep -A trust -E UTF8 >/dev/null
in_postgres pg_ctl start -s -w -D db -l log -o "-h '' -k $sockets"
stop() {
  trap '' INT TERM
  kill $(jobs -p) 2>/dev/null || true
  wait
  in_postgres pg_ctl stop -s -D db
  rm -rf "$sockets"
}
trap stop EXIT
trap exit INT TERM

database="postgresql:///postgres?host=$sockets&user=cellkeep"
for number in 0 1 2; do
  cellkeep serve "$app" --cluster "$database" --data "$folder/node$number" --port $((port + number)) &
  echo "Node $number is process $!."
done
echo "Kill one, and watch: cellkeep cluster status --data $folder/node0"
wait
