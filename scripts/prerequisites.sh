#!/bin/sh
# Says what is missing before a build can fail in a longer way.
status=0
missing() {
    echo "twinpool needs $1." >&2
    status=1
}
[ -x .venv/bin/pip ] && PYTHON=.venv/bin/python

if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    missing "Python 3.11 or newer; install it, or name it: make PYTHON=python3.12"
elif ! "$PYTHON" -c 'import ensurepip' 2>/dev/null; then
    missing "Python's venv module (Debian and Ubuntu: apt install python3-venv)"
elif ! [ -f "$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ]; then
    missing "Python's headers (Debian and Ubuntu: apt install python3-dev)"
fi

if ! echo 'static_assert(__builtin_bit_cast(int, 0.f) == 0);' |
    $CXX -std=c++20 -fsyntax-only -x c++ - 2>/dev/null; then
    missing "a C++20 compiler, GCC 11 or Clang 14 or newer (Debian and Ubuntu: apt install g++; macOS: xcode-select --install)"
fi

# On Linux, the torch on PyPI is the CUDA build.
if [ $status = 0 ] && [ "$(uname)" = Linux ] && ! [ -e /dev/nvidiactl ] && ! [ -e /dev/dxg ] &&
    ! ls -d .venv/lib/*/site-packages/torch >/dev/null 2>&1 &&
    ! { "$PYTHON" -m pip config list 2>/dev/null || env; } | grep -qi 'index[-_]url='; then
    cat >&2 <<NOTE

This machine has no NVIDIA GPU, and pip is about to download torch's CUDA build: 2.7 GB, and 5 GB once
installed. It works. For the CPU build, which is a tenth of that, press Ctrl-C and run:

    PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu make $GOALS

NOTE
fi
exit $status
