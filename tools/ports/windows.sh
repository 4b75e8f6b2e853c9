#!/usr/bin/env bash
# Runs Python for Windows on x86-64 under Wine, with this checkout's Treadle. The first run sets it up.
#
#   tools/ports/windows.sh -m treadle doctor
#
# Mesa's llvmpipe gives it WebGPU and WebGL2, on a display of its own.
set -euo pipefail
PORT=windows
source "$(dirname "$0")/common.sh"
PIP_OPTIONS=(--target "$ROOT/env/Lib/site-packages" --platform=win_amd64)

export TREADLE_TEST_EMULATOR=wine
export WINEPREFIX="$ROOT/prefix" WINEDEBUG=${WINEDEBUG:--all} WINEPATH="Z:$ROOT/env/Library/bin"
# Wine 8's ucrtbase lacks crealf, which NumPy calls. Its Direct3D 12 cannot compile wgpu's shaders.
export WINEDLLOVERRIDES="ucrtbase=n,b;d3d12,mscoree,mshtml,winedbg.exe=d"

# Python under Wine cannot start with its output in a file, but a pipe always works.
run_python() {
    xvfb-run --auto-servernum --error-file=/dev/null bash -c \
        'set -o pipefail; wine "$@" </dev/null 2>&1 | cat' - "$ROOT/env/python.exe" "$@"
}

set_up() {
    install_python win-64
    # From Python 3.12, `platform` asks WMI, which aborts Wine 8. Without this module it does not ask.
    rm -f "$ROOT/env/DLLs/_wmi.pyd"
    # wgpu imports ProcessPrng from a DLL that Wine 8 lacks, so this one forwards it to RtlGenRandom.
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$ROOT/prng.def"
    ld -m i386pep --shared -e 0 -o "$ROOT/env/bcryptprimitives.dll" "$ROOT/prng.def"
    env -u DISPLAY wine winecfg -v win10
    # That server has no display, and must not serve a run that has one.
    wineserver --wait
    install_wheels packaging
    run_python "Z:$TOOLS/requirements.py" "Z:$ROOT/requirements.txt"
    # pip judges the markers of indirect requirements by this machine, and so would miss these two.
    install_wheels --requirement "$ROOT/requirements.txt" colorama tzdata
}

require_packages wine wine64 xvfb xauth binutils mesa-vulkan-drivers libvulkan1 libgl1 libgl1-mesa-dri
ensure_set_up
# Without the drive letter, a subprocess that starts on C: would not find Treadle.
PYTHONPATH="Z:$CHECKOUT/src" run_python "$@"
