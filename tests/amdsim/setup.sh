#!/bin/bash
# Builds the simulator's surroundings, unless they are up to date, and prints their folder: $UNIGEMM_AMDSIM_DIR, or
# else unigemm/amdsim in the user's cache folder. It takes about 1 GB.
# Needs Debian on x86-64 with current package lists, g++, and a python3 with pip. Needs no root.
set -Eeuo pipefail
trap 'echo "amdsim: set-up failed at line $LINENO: $BASH_COMMAND" >&2' ERR

source_dir=$(dirname "$(realpath "$0")")
home=$(realpath -m "${UNIGEMM_AMDSIM_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/unigemm/amdsim}")
libraries=$home/sid/usr/lib/x86_64-linux-gnu

# Only Debian's unstable suite packages hipBLASLt. A private apt state reads it from the system's own mirror.
unpack_debian_packages() {
    local mirror package
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sort -u | sed -n 1p)
    if [ -z "$mirror" ]; then
        echo "amdsim: apt knows no Debian mirror. Use a Debian system or container, and run apt-get update." >&2
        exit 1
    fi
    rm -rf apt sid
    mkdir -p apt/lists/partial apt/cache/archives/partial apt/none sid
    touch apt/status
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" > apt/sources.list
    local apt=(apt-get -qq -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$home/apt/cache"
        -o Dir::Etc::SourceList="$home/apt/sources.list" -o Dir::Etc::SourceParts="$home/apt/none"
        -o Dir::State::Lists="$home/apt/lists" -o Dir::State::status="$home/apt/status")
    "${apt[@]}" --error-on=any update
    # The HIP runtime comes for its headers, and brings the LLVM whose disassembler decodes the kernels.
    "${apt[@]}" --yes --no-install-recommends --download-only install libhipblaslt-dev libamdhip64-dev
    for package in apt/cache/archives/*.deb; do
        dpkg-deb --extract "$package" sid
    done
    rm -r apt
}

install_python_packages() {
    python3 -m pip install --quiet --disable-pip-version-check --upgrade --target site msgpack
}

build_runtime() {
    local soname
    soname=$(objdump --private-headers "$libraries/libamdhip64.so" | awk '$1 == "SONAME" { print $2 }')
    rm -rf runtime
    mkdir -p runtime/include
    # Only HIP's headers: the rest of that folder belongs to another C library.
    ln -s "$home/sid/usr/include/hip" runtime/include/hip
    g++ -std=gnu++17 -O1 -Wall -Werror -shared -fPIC -isystem runtime/include "$source_dir/hip_runtime.cpp" \
        -Wl,--version-script="$source_dir/hip_runtime.map" -Wl,-soname,"$soname" -o "runtime/$soname"
    ln -s "$soname" runtime/libamdhip64.so
}

# once STEP [FILE...] runs STEP unless it has completed before, with the same text and the same files.
once() {
    local step=$1 fingerprint
    shift
    fingerprint=$({ echo "$home"; declare -f "$step"; cat /dev/null "$@"; } | sha256sum)
    if [ ! -f "$step.done" ] || [ "$(cat "$step.done")" != "$fingerprint" ]; then
        rm -f "$step.done"
        "$step" >&2
        echo "$fingerprint" > "$step.done"
    fi
}

mkdir -p "$home"
cd "$home"
exec 9> lock
flock 9
once unpack_debian_packages
once install_python_packages
once build_runtime "$source_dir"/hip_runtime.{cpp,map} unpack_debian_packages.done
echo "$home"
