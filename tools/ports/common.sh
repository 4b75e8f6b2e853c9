# What arm64.sh and windows.sh share. Each sets PORT and PIP_OPTIONS, defines `set_up`, and calls `ensure_set_up`.
#
# TREADLE_PORTS is the folder for the environments, PORT_PYTHON their version of Python, and HOST_PYTHON a
# Python of this machine that has pip.

TOOLS=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
CHECKOUT=$(cd "$TOOLS/../.." && pwd)
VERSION=${PORT_PYTHON:-3.11}
ROOT=${TREADLE_PORTS:-${XDG_CACHE_HOME:-$HOME/.cache}/treadle-ports}/$PORT-$VERSION
HOST_PYTHON=${HOST_PYTHON:-python3}

# Without bytecode, every process would compile NumPy and pytest again under emulation.
unset PYTHONDONTWRITEBYTECODE

fail() {
    echo "$PORT: $*" >&2
    exit 1
}

require_packages() {
    [ "$(uname -sm)" = "Linux x86_64" ] && command -v dpkg-query >/dev/null ||
        fail "this needs Debian or Ubuntu on x86-64. On the system itself, run the tests with pytest."
    local package missing=()
    for package in "$@"; do
        dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            missing+=("$package")
    done
    [ "${#missing[@]}" -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] ||
        fail "some packages are missing, and only root can install them. Run this, and try again:
    sudo apt-get install --no-install-recommends ${missing[*]}"
    echo "Installing ${missing[*]}" >&2
    apt-get update --quiet=2 >&2
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=120 \
        install --quiet=2 --yes --no-install-recommends "${missing[@]}" >&2
}

# Installs the Python of a conda platform into $ROOT/env.
install_python() {
    micromamba create --quiet --yes --no-pyc --prefix "$ROOT/env" --platform "$1" --channel conda-forge \
        "python=$VERSION"
}

# This machine's pip fetches the wheels, since it has the user's settings.
install_wheels() {
    "$HOST_PYTHON" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile \
        --only-binary=:all: --python-version "$VERSION" --upgrade "${PIP_OPTIONS[@]}" "$@"
}

# Sets the environment up again only if the requirements or these scripts have changed.
ensure_set_up() {
    local wanted
    wanted=$({
        "$HOST_PYTHON" "$TOOLS/requirements.py" || fail "$HOST_PYTHON must be Python 3.11 or later."
        cat "$TOOLS/common.sh" "$TOOLS/$PORT.sh"
    } | sha256sum)
    [ "$(cat "$ROOT/ready" 2>/dev/null)" != "$wanted" ] || return 0
    command -v micromamba >/dev/null ||
        fail "micromamba is not on the PATH, and it is what fetches a Python for another system.
It is one file and needs no root: see \"Micromamba Installation\" in the manual of Mamba."
    "$HOST_PYTHON" -m pip --version >/dev/null ||
        fail "$HOST_PYTHON has no pip. Name a Python that has in HOST_PYTHON, or use \`make test-$PORT\`."
    echo "Setting up Python $VERSION for $PORT in $ROOT. This happens once, and takes a few minutes." >&2
    rm -rf "$ROOT"
    mkdir -p "$ROOT"
    set_up >&2
    echo "$wanted" >"$ROOT/ready"
}
