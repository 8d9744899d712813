# Sourced by the other scripts: make .venv with the Python that .python-version names.
cd "$(dirname "$0")/.."
version=$(cat .python-version)
if ! "python$version" -c "import ensurepip" 2>/dev/null; then
    echo "Install Python $version with its venv module, as in: uv python install $version" >&2
    exit 2
fi
case $(.venv/bin/python --version 2>/dev/null) in
    "Python $version".*) "python$version" -m venv .venv ;;
    *) "python$version" -m venv --clear .venv ;;
esac
