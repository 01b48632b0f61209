#!/bin/sh
# What both images hold beside twinpool itself: its dependencies, its user and its folders.
# The packages come from /wheels if WHEELS is set, and else torch comes from TORCH_INDEX if that is.
set -eu
export PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/lists/constraints.txt
python3 -m venv /opt/twinpool
if [ -n "${WHEELS:-}" ]; then
    export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
elif [ -n "${TORCH_INDEX:-}" ]; then
    pip install --upgrade pip  # An old one cannot read PyTorch's index.
    pip install --index-url "$TORCH_INDEX" torch
fi
pip install -r /lists/run.txt

# Python's own images come without bytecode, and a read-only root could never keep any.
python -m compileall -q -x '/(test|tests|site-packages)/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

# A new volume takes its owner from the folder that it is mounted on.
useradd --uid 10001 --create-home twinpool
install -d -o twinpool /models /mnt/models /secret
