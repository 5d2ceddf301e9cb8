#!/usr/bin/env bash
# Runs the CPU kernels' tests under AddressSanitizer and UBSan, for each instruction set.
#
#   scripts/check_memory.sh [pytest's arguments]     by default, those of the kernels' callers
#
# It needs GCC and the environment that `make install` sets up, which it leaves as it is.
# INSTRUCTION_SETS names those to run; one that the processor lacks runs the next lower one.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
libraries=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
site=$PWD/build/sanitized/site

CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer" \
  GNNLAYERS_CUDA=OFF pip install --quiet --no-deps --no-build-isolation --upgrade --target "$site" \
  -Cbuild-dir=build/sanitized -Cinstall.strip=false -Ccmake.build-type=RelWithDebInfo \
  -Ccmake.define.CMAKE_CXX_FLAGS_RELWITHDEBINFO="-O1 -g1" .

# Python is not instrumented, so the runtime is loaded first, with the C++ library whose exceptions
# it intercepts. -S and -P put the editable install and the checkout out of sight.
sanitized() {
  LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 PYTHONPATH=$site:$libraries \
    python -S -P "$@"
}

# A clean run says nothing unless a fault would show: this call writes past its output.
planted=$(sanitized -c '
import torch
from gnnlayers._backend import core
keys = torch.zeros(200, dtype=torch.int)
core.on(keys).sort(keys, 8, torch.empty_like(keys), torch.empty(100, dtype=torch.int))
' 2>&1 || true)
grep -q heap-buffer-overflow <<<"$planted" || { echo "a planted fault went unseen: $planted" && false; }

[ $# -gt 0 ] || set -- tests/primitives tests/ops tests/graph tests/compiler
for name in ${INSTRUCTION_SETS:-avx512 avx2 baseline}; do
  echo "== $name"
  # A report goes to the process's own stderr, which pytest must not hold back.
  GNNLAYERS_CPU_ISA=$name sanitized -m pytest --quiet --capture=sys -k "not cuda" "$@"
done
