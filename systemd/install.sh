#!/bin/sh
# Installs or upgrades cxrd from a directory of wheels, offline. It starts nothing, and keeps the configuration,
# the bundle and the state. PYTHON selects the interpreter. DESTDIR installs under another root, for a trial.
set -eu
umask 022

exit_with_error() {
  echo "install.sh: $1" >&2
  exit 1
}

case "$#:${2-}" in
  2:cpu | 2:gpu) wheels=$1 extra=$2 ;;
  *) exit_with_error "usage: install.sh WHEELS cpu|gpu" ;;
esac
source_directory=$(dirname "$0")
root=${DESTDIR:+$(realpath -m "$DESTDIR")}
python=${PYTHON:-/usr/bin/python3}
venv=$root/opt/cxrd/venv
units=$root/etc/systemd/system
config=$root/etc/cxrd/cxrd.toml
link=$root/usr/local/bin/cxrd

set -- "$wheels"/pip-*.whl
[ -f "$1" ] || exit_with_error "$wheels has no wheel of pip; see docs/systemd.md"
pip=$1/pip  # run from its wheel, because Debian's Python does not include pip
if [ -z "$root" ]; then
  [ "$(id -u)" = 0 ] || exit_with_error "run this as root"
  case $("$python" -c 'import sys; print(sys.base_prefix)')/ in
    /home/* | /root/* | /tmp/*)
      exit_with_error "$python is in a directory that the unit hides; set PYTHON to a system-wide interpreter" ;;
  esac
fi

# A venv is not relocatable, so the old one is renamed, and restored if anything fails.
restore_venv() {
  rm -rf "$venv"
  [ ! -d "$venv.old" ] || mv "$venv.old" "$venv"
}
[ ! -d "$venv.old" ] || restore_venv  # the previous run was killed
[ ! -d "$venv" ] || mv "$venv" "$venv.old"
trap restore_venv EXIT
trap 'exit 1' HUP INT TERM
"$python" -m venv --without-pip "$venv"
# Always install the hl7 and http extras, so that cxrd still starts after either table is added to the configuration.
"$venv/bin/python" -I "$pip" --isolated install --quiet --no-cache-dir --no-index --find-links "$wheels" \
  "cxrd[$extra,hl7,http]"
"$venv/bin/cxrd" --version
trap - EXIT
[ ! -d "$venv.old" ] || mv "$venv.old" "$venv.gone"
rm -rf "$venv.gone"

install -D -m 644 "$source_directory/sysusers.conf" "$root/etc/sysusers.d/cxrd.conf"
systemd-sysusers ${root:+"--root=$root"} cxrd.conf
[ -e "$config" ] || "$venv/bin/cxrd" init --config "$config" --no-http \
  --bundle /opt/cxrd/bundle --state-dir /var/lib/cxrd >/dev/null
mkdir -p "$(dirname "$link")"
[ -e "$link" ] || ln -sf /opt/cxrd/venv/bin/cxrd "$link"
install -D -m 644 "$source_directory/cxrd.service" "$units/cxrd.service"
if [ "$extra" = gpu ]; then
  install -D -m 644 "$source_directory/cxrd-nvidia.service" "$units/cxrd-nvidia.service"
  install -D -m 644 "$source_directory/nvidia.conf" "$units/cxrd.service.d/nvidia.conf"
else
  rm -f "$units/cxrd-nvidia.service" "$units/cxrd.service.d/nvidia.conf"
fi
