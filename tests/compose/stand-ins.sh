#!/bin/sh
# Makes stand-ins for the public images from Debian's packages, for an engine that can pull none.
# Each has what we use of its original, and little else. It needs root and debootstrap.
set -eu
if docker image inspect twinpool-stand-in:python-slim twinpool-stand-in:prometheus \
    twinpool-stand-in:python >/dev/null 2>&1; then
    exit 0
fi
root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

install_packages() {
    chroot "$root" apt-get install -y -qq --no-install-recommends "$@" >/dev/null
    chroot "$root" apt-get clean
}

import_as() {
    name=$1
    shift
    tar -C "$root" -c . | docker import "$@" - "twinpool-stand-in:$name"
}

debootstrap --variant=minbase --include=ca-certificates,python3-venv bookworm "$root" >/dev/null
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"  # Packages are to start no service.
chmod +x "$root/usr/sbin/policy-rc.d"
chroot "$root" apt-get update -qq
chroot "$root" apt-get clean
import_as python-slim

install_packages prometheus wget
install -d -o nobody "$root/prometheus"
import_as prometheus -c 'USER nobody' -c 'ENTRYPOINT ["prometheus"]' \
    -c 'CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]'

install_packages g++ python3-dev
import_as python
