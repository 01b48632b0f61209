#!/bin/sh
# Triton compiles its link to the driver on first use, and the final image has no compiler. So it is
# built here, into Triton's cache, against an empty stand-in for the driver's library.
set -eu
folder=${1:-/opt/triton}
export TRITON_CACHE_DIR="$folder/cache" TRITON_LIBCUDA_PATH="$folder/stub"
mkdir -p "$TRITON_LIBCUDA_PATH"
echo 'void stand_in(void) {}' |
    gcc -shared -x c - -Wl,-soname,libcuda.so.1 -o "$TRITON_LIBCUDA_PATH/libcuda.so.1"
# The stand-in has none of the driver's functions, so the linker must be told to keep its name.
printf '#!/bin/sh\nexec gcc -Wl,--no-as-needed "$@"\n' >"$folder/cc"
chmod +x "$folder/cc"
CC="$folder/cc" python -P - <<'PYTHON'
from contextlib import suppress
from triton.backends.nvidia.driver import CudaUtils

with suppress(ImportError):  # It is built, and cannot be loaded without a driver.
    CudaUtils()
PYTHON
rm "$folder/cc"
ls "$TRITON_CACHE_DIR"/*/cuda_utils*.so
