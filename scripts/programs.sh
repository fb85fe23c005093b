#!/usr/bin/env bash
# Install those of the named programs that are missing: from Debian where it has them and we may,
# otherwise from conda-forge into .tools.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
PATH="$PATH:$tools/bin"

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo --non-interactive "$@"; fi
}

from_debian() {
    local package=$1
    case "$1" in
        redis-server | chromium | shellcheck | slurmctld | slurmd) ;;
        ip) package=iproute2 ;;
        munged) package=munge ;;
        nginx) package=nginx-light ;;
        promtool) package=prometheus ;;
        sbatch) package=slurm-client ;;
        *) return 1 ;;
    esac
    command -v apt-get >/dev/null && as_root true 2>/dev/null &&
        as_root apt-get update -qq &&
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$package" >/dev/null
}

from_conda_forge() {
    local package=$1 verb=create conda
    case "$1" in
        chromium | ip | munged | sbatch | slurm*) return 1 ;;
        minio) package=minio-server ;;
        promtool) package=prometheus ;;
    esac
    [ -d "$tools/conda-meta" ] && verb=install
    conda=$(command -v micromamba || command -v mamba || command -v conda) &&
        "$conda" "$verb" --yes --quiet --prefix "$tools" --override-channels --channel conda-forge "$package"
}

for program in "$@"; do
    command -v "$program" >/dev/null && continue
    echo "Installing $program"
    from_debian "$program" || from_conda_forge "$program" || {
        echo "$program could not be installed. Put it on PATH, or install micromamba and run this again." >&2
        exit 1
    }
done
