#!/usr/bin/env bash
# Runs a command where a kubelet and containerd cannot change the machine: in private network, mount, PID, UTS, IPC
# and cgroup namespaces, with every file system read-only but for fresh ones in memory. The processes, mounts and files
# vanish with the namespaces. The cgroups would not, so this script removes them, and then checks that all is as it was.
set -euo pipefail

# The kubelet sets these, and no namespace covers them.
readonly SYSCTLS=(
  /proc/sys/vm/{overcommit_memory,panic_on_oom}
  /proc/sys/kernel/{panic,panic_on_oops}
  /proc/sys/kernel/keys/{root_maxkeys,root_maxbytes}
)
readonly CGROUPS=/sys/fs/cgroup

# Prints the type, mount point and options of each cgroup hierarchy.
hierarchies() {
  findmnt --raw --noheadings --types cgroup,cgroup2 --output FSTYPE,TARGET,FS-OPTIONS
}

# Prints where the sandbox's cgroup goes in one hierarchy.
group_in() {
  local type=$1 target=$2 options=$3 controllers path
  # Version 1 nests under the caller, whose limits then hold. In version 2 a group with processes cannot delegate.
  if [[ $type == cgroup ]]; then
    while IFS=: read -r _ controllers path; do
      if [[ -n $controllers && ,$options, == *",$controllers,"* ]]; then target=$target${path%/}; fi
    done </proc/self/cgroup
  fi
  echo "$target/sutler-node-$$"
}

machine_state() {
  cat "${SYSCTLS[@]}" /proc/self/mounts
  hostname
  ip -brief address
  ls -d /var/lib/{kubelet,containerd,cni} /var/log/{pods,containers} /run/containerd /etc/cni 2>/dev/null || true
  find "$CGROUPS" -type d \( -name "sutler-node-$$" -o -name 'kubepods*' -o -name k8s.io \)
}

remove_groups() {
  local group
  for group in "${groups[@]}"; do
    # The kernel empties a group a moment after its last process has ended.
    for _ in {1..50}; do
      [[ -d $group ]] || break
      find "$group" -depth -type d -delete 2>/dev/null || sleep 0.1
    done
  done
}

outside() {
  local before type target options group status=0
  before=$(machine_state)
  groups=()
  trap remove_groups EXIT
  while read -r type target options; do
    group=$(group_in "$type" "$target" "$options")
    mkdir "$group"
    groups+=("$group")
    if [[ $type == cgroup && ,$options, == *,cpuset,* ]]; then
      cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
      cat "$group/../cpuset.mems" >"$group/cpuset.mems"
    fi
  done < <(hierarchies)

  # In the background, so that a signal reaches the trap at once. Killing unshare ends everything inside.
  SANDBOX_GROUPS=${groups[*]} unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc "$0" --join "$@" &
  local sandbox=$!
  trap 'kill -KILL "$sandbox"' INT TERM HUP
  wait "$sandbox" || status=$?
  remove_groups

  diff <(echo "$before") <(machine_state) || { echo "sandbox.sh: the machine has changed" >&2 && exit 1; }
  echo "The machine's mounts, addresses, cgroups, sysctls and runtime folders are as they were."
  exit "$status"
}

# A cgroup namespace is rooted where its maker stands, so the groups are joined first.
join() {
  local group
  for group in $SANDBOX_GROUPS; do echo 0 >"$group/cgroup.procs"; done
  exec unshare --cgroup "$0" --inside "$@"
}

remount_cgroups() {
  local mounts type target options
  mounts=$(hierarchies)
  while read -r type target options; do
    umount "$target"
    mount -t "$type" -o "$options" "$type" "$target"
  done <<<"$mounts"
  if [[ -f $CGROUPS/cgroup.controllers ]]; then
    mkdir "$CGROUPS/init"
    echo 0 >"$CGROUPS/init/cgroup.procs"
    sed -E 's/[a-z_]+/+&/g' "$CGROUPS/cgroup.controllers" >"$CGROUPS/cgroup.subtree_control"
  fi
}

inside() {
  local target sysctl
  remount_cgroups
  findmnt --real --raw --noheadings --output TARGET | while read -r target; do
    mount -o remount,bind,ro "$(printf %b "$target")"
  done
  for target in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs "$target"; done
  # Volumes reach pods by mount propagation. This namespace was made private, so none of it reaches the machine.
  mount --make-rshared /

  mkdir /run/sysctls /run/tmp
  for sysctl in "${SYSCTLS[@]}"; do
    cat "$sysctl" >"/run/sysctls/${sysctl##*/}"
    mount --bind "/run/sysctls/${sysctl##*/}" "$sysctl"
  done

  hostname node
  ip link set lo up
  # The kubelet refuses a loopback address as the node's own. This one is reserved for documentation.
  ip address add 192.0.2.1/32 dev lo

  # This shell stays as process 1, to reap what the runtime leaves behind.
  TMPDIR=/run/tmp HOME=/run/tmp "$@" &
  wait $!
}

case ${1-} in
  "") echo "usage: sandbox.sh COMMAND [ARGUMENT...]" >&2 && exit 2 ;;
  --join) join "${@:2}" ;;
  --inside) inside "${@:2}" ;;
  *)
    ((EUID == 0)) || { echo "sandbox.sh: a kubelet needs root" >&2 && exit 1; }
    outside "$@"
    ;;
esac
