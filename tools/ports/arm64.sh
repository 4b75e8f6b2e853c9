#!/usr/bin/env bash
# Runs Python for Linux on arm64 under QEMU, with this checkout's Treadle. The first run sets it up.
#
#   tools/ports/arm64.sh -m treadle doctor
#
# QEMU_CPU picks the processor, such as cortex-a72 or max.
set -euo pipefail
PORT=arm64
source "$(dirname "$0")/common.sh"
PIP_OPTIONS=(--target "$ROOT/env/lib/python$VERSION/site-packages" --platform=manylinux{2014,_2_{17..31}}_aarch64)

export TREADLE_TEST_EMULATOR=qemu

set_up() {
    install_python linux-aarch64
    # With -0, sys.executable is this wrapper, so subprocesses are emulated too and binfmt is not needed.
    cat >"$ROOT/python" <<END
#!/bin/sh
exec qemu-aarch64 -cpu "\${QEMU_CPU:-neoverse-n1}" -L /usr/aarch64-linux-gnu -E PYTHONHOME="$ROOT/env" \\
    -E LD_LIBRARY_PATH="$ROOT/env/lib" -0 "$ROOT/python" "$ROOT/env/bin/python$VERSION" "\$@"
END
    chmod +x "$ROOT/python"
    install_wheels packaging
    "$ROOT/python" "$TOOLS/requirements.py" "$ROOT/requirements.txt"
    # pyamg has no wheel for this system, so the tests that need it are skipped.
    sed -i '/^pyamg/d' "$ROOT/requirements.txt"
    install_wheels --requirement "$ROOT/requirements.txt"
}

require_packages qemu-user libc6-arm64-cross
ensure_set_up
PYTHONPATH="$CHECKOUT/src" exec "$ROOT/python" "$@"
