#!/usr/bin/env bash
# Cross-compiles the CPU module for aarch64, and runs its tests under qemu.
#
#   scripts/check_aarch64.sh [pytest's arguments]     by default a tenth of the kernels' tests, as qemu is slow
#
# It needs Debian 12 with g++-aarch64-linux-gnu and qemu-user-static, and the environment that
# `make install` sets up. The Python that it downloads is kept in build/checks/aarch64.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
home=$PWD/build/checks/aarch64
root=$home/root site=$home/site

if [ ! -d "$root" ]; then
  mkdir -p "$home/lists/partial" "$home/debs"
  apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists="$home/lists")
  "${apt[@]}" update
  (cd "$home/debs" && "${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib,dev} \
    lib{c6,gcc-s1,stdc++6,expat1,ffi8,ssl3,bz2-1.0,lzma5,sqlite3-0,uuid1,crypt1} zlib1g)
  for deb in "$home"/debs/*.deb; do dpkg -x "$deb" "$root"; done
fi
if [ ! -d "$site/pytest" ]; then
  pip=(pip install --quiet --target "$site" --only-binary=:all: --python-version 3.11
    --platform=manylinux{_2_28,_2_27,2014}_aarch64)
  "${pip[@]}" --no-deps torch==2.9.1 # which has no CUDA there, though pip would fetch this machine's
  "${pip[@]}" torch-geometric pytest hypothesis scipy sympy networkx filelock typing-extensions
fi

printf '#!/bin/sh\nexec qemu-aarch64-static -cpu neoverse-n1 -L %s -0 "$0" %s "$@"\n' \
  "$root" "$root/usr/bin/python3.11" >"$home/python"
chmod +x "$home/python"

cmake -S . -B "$home/build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DGNNLAYERS_CUDA=OFF \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" -DPython_EXECUTABLE="$home/python" \
  -DPython_INCLUDE_DIR="$root/usr/include/python3.11" -DPYTHON_MODULE_EXTENSION=.so \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" --log-level=WARNING
cmake --build "$home/build"
rm -rf "$site/gnnlayers" && cp -r gnnlayers "$site"
cmake --install "$home/build" --prefix "$site"

# From another folder, the checkout's sources do not hide that copy.
cd tests
export PYTHONPATH=$site OMP_WAIT_POLICY=PASSIVE
"$home/python" -m gnnlayers info
[ $# -gt 0 ] || set -- primitives graph ops --one-in 10 -k "not (compile or features or export or any_)"
"$home/python" -m pytest --quiet "$@"
