#!/bin/sh
# Makes a peer's directory if there is none, and serves it. Arguments go to `fednode serve`.
# docs/how-to/operate/containers.md lists the variables. It may be killed at any point, and run again.
# With the argument `gateway`, it serves the gateway in FEDNODE_DIR instead.
set -eu
umask 077

fail() {
  echo "start.sh: $*" >&2
  exit 2
}

make_password() {
  [ ! -s "$1" ] || return 0
  python3 -c 'import secrets; print(secrets.token_urlsafe(32))' >"$1.new"
  sync "$1.new"
  mv "$1.new" "$1"
}

# A staged key may stand in for one that was lost.
seed_has() {
  [ -s "$PEER_SEED/$1" ] || [ -s "$PEER_SEED/$2" ] ||
    fail "$PEER_SEED has no $1. Put the files of keys/ beside fednode.toml there."
}

# Beside its place and then renamed, so that no later start finds half a peer.
make_directory() {
  # This is deleted, so it has a name that nobody would give to a backup being restored.
  new=$(dirname "$FEDNODE_DIR")/.$(basename "$FEDNODE_DIR").start-scratch
  rm -rf "$new"
  if [ -n "${PEER_SEED:-}" ]; then
    # The seed is read only once, so a copy that lacked a key would stay broken.
    seed_has log.key log.key.next
    seed_has witness.key witness.key.next
    seed_has tls.key tls.next
    seed_has tls.crt tls.next
    # Each copy would make its own, and exporters trust only one.
    [ ! -e "$PEER_SEED/otlp.key" ] || [ -s "$PEER_SEED/otlp.crt" ] ||
      fail "$PEER_SEED has otlp.key but no otlp.crt. Put the peer's otlp.crt there too."
    # Token files trust only one too.
    [ ! -e "$PEER_SEED/web.key" ] || [ -s "$PEER_SEED/web.crt" ] ||
      fail "$PEER_SEED has web.key but no web.crt. Put the peer's keys/web.crt there too."
    mkdir -p "$new/keys"
    for name in fednode.toml identity.json federation.txt; do
      cat "$PEER_SEED/$name" >"$new/$name"
    done
    # By name, so that a passphrase in the same folder is not put beside the keys.
    for name in otlp.crt store.id move.json signed-manifests.json evaluator.token; do
      [ ! -e "$PEER_SEED/$name" ] || cat "$PEER_SEED/$name" >"$new/$name"
    done
    for file in "$PEER_SEED"/*.key "$PEER_SEED"/*.next "$PEER_SEED/tls.crt" "$PEER_SEED/web.crt"; do
      [ ! -e "$file" ] || cat "$file" >"$new/keys/${file##*/}"
    done
    sync -f "$new"
  elif [ -n "${PEER_PREFIX:-}" ] && [ -n "${PEER_HOST:-}" ]; then
    fednode init "$new" --prefix "$PEER_PREFIX" --advertise "$PEER_HOST" --json \
      --listen "${FEDNODE_LISTEN:-0.0.0.0:7401}" --api "${FEDNODE_API:-0.0.0.0:7402}" \
      ${FEDNODE_WEB_LISTEN:+--web "$FEDNODE_WEB_LISTEN"}
  else
    fail "$FEDNODE_DIR holds no peer. Run fednode init, or set PEER_PREFIX and PEER_HOST."
  fi
  mv -T "$new" "$FEDNODE_DIR"
  sync "$(dirname "$FEDNODE_DIR")"
}

publish() {
  cp "$1" "$2.new"
  chmod 644 "$2.new"
  sync "$2.new"
  mv "$2.new" "$2"
}

wait_for() {
  [ -e "$1" ] || echo "waiting for $1" >&2
  while [ ! -e "$1" ]; do sleep 0.2; done
}

# A prefix may hold a slash.
shared() {
  echo "$PEER_EXCHANGE/$(echo "$1" | tr / %).$2"
}

# The first member drafts, and each signs after the one before it.
federate() {
  case " $PEER_MEMBERS " in
  *" $PEER_PREFIX "*) ;;
  *) fail "PEER_MEMBERS does not name $PEER_PREFIX" ;;
  esac
  publish "$FEDNODE_DIR/identity.json" "$(shared "$PEER_PREFIX" json)"
  set --
  for member in $PEER_MEMBERS; do
    wait_for "$(shared "$member" json)"
    set -- "$@" "$(shared "$member" json)"
  done
  draft=$FEDNODE_DIR/draft.txt
  before=
  for member in $PEER_MEMBERS; do
    signed=$(shared "$member" signed)
    if [ "$member" = "$PEER_PREFIX" ] && [ ! -e "$signed" ]; then
      if [ -n "$before" ]; then
        cp "$before" "$draft"
      elif [ ! -e "$draft" ]; then
        fednode federation create "$draft" "$@"
      fi
      fednode federation sign "$draft"
      publish "$draft" "$signed"
    fi
    wait_for "$signed"
    before=$signed
  done
  fednode federation join "$before"
  touch "$FEDNODE_DIR/federated"
  rm -f "$draft"
}

if [ "${1:-}" = make-password ]; then
  make_password "${PEER_PASSWORD_FILE:?name the file to write}"
  exit
fi

# As a container's first process, a shell ignores the signals that it does not trap.
trap 'exit 143' TERM INT
: "${FEDNODE_DIR:?name the directory of the peer}"
export FEDNODE_DIR="${FEDNODE_DIR%/}"
if [ -n "${CREDENTIALS_DIRECTORY:-}" ] && [ -e "$CREDENTIALS_DIRECTORY/passphrase" ] &&
  [ -z "${FEDNODE_PASSPHRASE_FILE+set}${FEDNODE_PASSPHRASE+set}" ]; then
  export FEDNODE_PASSPHRASE_FILE="$CREDENTIALS_DIRECTORY/passphrase"
fi
[ "${1:-}" != gateway ] || exec fednode gateway serve
if [ -n "${PEER_PASSWORD_FILE:-}" ]; then
  PGPASSWORD=$(cat "$PEER_PASSWORD_FILE")
  export PGPASSWORD
fi
if [ ! -e "$FEDNODE_DIR/fednode.toml" ]; then
  if [ -d "$FEDNODE_DIR" ] && [ -n "$(ls -A "$FEDNODE_DIR")" ]; then
    fail "$FEDNODE_DIR holds files, but no fednode.toml. Restore it, or name a new directory."
  fi
  make_directory
fi
if [ -n "${PEER_MEMBERS:-}" ] && [ ! -e "$FEDNODE_DIR/federated" ]; then
  : "${PEER_EXCHANGE:?name the folder that the members share}" "${PEER_PREFIX:?name this member}"
  federate
fi
exec fednode serve "$@"
