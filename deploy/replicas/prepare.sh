#!/bin/sh
# Fills the volumes of compose.yaml from the owner's home, which is FEDNODE_DIR.
# Neither step replaces what it has finished, so each may be killed and run again.
set -eu
umask 077

# Beside its place and then renamed, so that no later start finds half a directory.
settle() {
  sync -f "$1.start-scratch"
  mv -T "$1.start-scratch" "$1"
  sync -f "$1"
}

# lay_out VOLUMES OPTION...: the options are those of `fednode replicas init`.
lay_out() {
  volumes=$1
  shift
  if [ ! -e "$FEDNODE_DIR" ]; then
    rm -rf "$FEDNODE_DIR.start-scratch"
    fednode replicas init "$FEDNODE_DIR.start-scratch" --json "$@"
    settle "$FEDNODE_DIR"
  fi
  for replica in "$FEDNODE_DIR"/replica-*; do
    [ -d "$replica" ] || continue
    place=$volumes/${replica##*/}/peer
    if [ ! -e "$place" ]; then
      rm -rf "$place.start-scratch"
      cp -a "$replica" "$place.start-scratch"
      settle "$place"
    fi
    # The owner keeps no replica's keys.
    rm -rf "$replica"
  done
}

# gateway DIR OPTION...: the options are those of `fednode gateway init`.
gateway() {
  place=$1
  shift
  [ ! -e "$place" ] || return 0
  token=$FEDNODE_DIR/gateway.token
  # The replicas may still be starting.
  for _ in $(seq 60); do
    fednode health >/dev/null 2>&1 && break
    sleep 1
  done
  [ -e "$token" ] || fednode token create --scope reader --actor gateway --out "$token" --json
  rm -rf "$place.start-scratch"
  fednode gateway init "$place.start-scratch" --token "$token" --json "$@"
  settle "$place"
  rm "$token"
}

: "${FEDNODE_DIR:?name the home of the partition}"
step=${1:?give lay-out or gateway}
shift
case $step in
lay-out) lay_out "$@" ;;
gateway) gateway "$@" ;;
*)
  echo "prepare.sh: give lay-out or gateway" >&2
  exit 2
  ;;
esac
