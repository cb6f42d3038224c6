# Sourced by the other scripts. Moves to the repository's root, and makes .venv if need be.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "aimdo needs Python 3.10 or later: install it, or name it in PYTHON." >&2
    exit 1
fi
[ -x .venv/bin/pip ] || "$python" -m venv .venv
install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }
