# shellcheck shell=bash
# Sourced by setup.sh: runs a long step with a line of progress in place of its output.

# show_progress DOING PROGRAM: reads the program's output, and reports on stderr. A terminal gets
# one line that is rewritten, and a pipe a new line every 15 s.
show_progress() {
  local doing=$1 step=working line='' part text columns='' interval=15 start=$SECONDS due=0 shown=''
  # Scripts use `./dev python`, so Bazel gets no report until it has something to build or wait for.
  [[ $2 != bazel ]] || step=''
  local working='^\[[0-9,]+ / [0-9,]+\] (Compiling|Linking) [^; ]+|^Another command'
  local waiting='waiting for another build'
  if [[ -t 2 && ${TERM:-dumb} != dumb ]]; then
    columns=$(stty size <&2 | cut -d' ' -f2) || true
    ((columns > 0)) || columns=80
    interval=1
  fi
  while true; do
    if IFS= read -r -t 1 part; then
      [[ $line$part =~ $working ]] && step=${BASH_REMATCH[0]/#Another command/$waiting}
      line=''
    elif (($? > 128)); then
      # The timeout keeps the clock going, but may fall in the middle of a line.
      line+=$part
    else
      break
    fi
    [[ -n $step && $SECONDS -ge $due ]] || continue
    text="dev: $doing, $((SECONDS - start)) s: $step"
    if [[ -n $columns ]]; then printf '\r\e[K%s' "${text:0:columns-1}"; else echo "$text"; fi >&2
    due=$((SECONDS + interval)) shown=yes
  done
  [[ -z $shown || -z $columns ]] || printf '\r\e[K' >&2
}

# quietly DOING COMMAND...: shows the command's progress, and its whole output only if it fails.
quietly() {
  local doing=$1 log status=0
  shift
  log=$(mktemp)
  (
    set -o pipefail
    "$@" </dev/null 2>&1 | tee "$log" | show_progress "$doing" "$1"
  ) || status=$?
  [[ $status == 0 ]] || cat "$log" >&2
  rm -f "$log"
  [[ $status == 0 ]] || die "$doing failed"
}
