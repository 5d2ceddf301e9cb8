#!/usr/bin/env bash
# Installs gnnlayers as a user would, and runs the main job outside the checkout.
#
#   scripts/check_install.sh [check ...]     by default, all. docs/development.md lists them.
#
# It needs the environment that `make install` sets up, whose libraries it borrows. Each source
# install compiles the core again. What a check downloads or builds is kept in build.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
export PATH=$PWD/.venv/bin:$PATH
libraries=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
kept=$PWD/build/checks
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() {
  rm -rf "$scratch/site"
  pip install --verbose --no-deps --target "$scratch/site" "$@" >"$scratch/log" 2>&1 ||
    { tail -n 50 "$scratch/log" && false; }
}

# Without the site module the editable install is out of sight, and only its libraries are in it.
run() (
  cd "$scratch"
  PYTHONPATH=$scratch/site:$libraries python -S "$@"
)

main_job() {
  run -m gnnlayers info | tee "$scratch/info"
  run -c '
import gnnlayers.train.cli
from gnnlayers._compiler import nvrtc
assert nvrtc._headers()
with gnnlayers.strict("compiled kernels" in open("info").read()):
    job = ["fit", "--config=rgcn_umls", "--trainer.max_epochs=5", "--trainer.enable_progress_bar=false"]
    assert gnnlayers.train.cli.run(job)["test_mrr"] > 0.4
'
}

# In a build folder of this name, which the next run takes up.
install_in() {
  install --no-build-isolation -Cbuild-dir="build/$1" "$checkout"
}

has() {
  grep -q "$1" "$scratch/info" || { echo "gnnlayers info lacks: $1" >&2 && false; }
}

# From conda-forge, in $kept/$1.
fetch() {
  [ -d "$kept/$1" ] || micromamba create --quiet --yes --channel conda-forge --prefix "$kept/$1" "${@:2}"
}

# The whole suite, in an environment with this Python and these packages.
suite_on() {
  local home=$kept/$1-env
  [ -d "$home" ] || { fetch "python$2" "python=$2" && "$kept/python$2/bin/python" -m venv "$home"; }
  "$home/bin/pip" install --quiet "pip>=25.1" # Python 3.10's own lacks -C
  "$home/bin/pip" install --quiet "${@:3}" pytest pytest-xdist hypothesis captum matplotlib onnxscript \
    scikit-build-core pybind11
  "$home/bin/pip" install --quiet onnxruntime || echo "going on without onnxruntime"
  GNNLAYERS_CPU=ON GNNLAYERS_CUDA=OFF "$home/bin/pip" install --quiet --no-build-isolation \
    -Cbuild-dir="build/$1-install" --editable ".[train,molecules]"
  "$home/bin/gnnlayers" info
  OMP_WAIT_POLICY=PASSIVE "$home/bin/pytest" -n 2 --dist worksteal
}

checks=("$@")
[ $# -gt 0 ] || checks=(wheel sdist git no-toolkit no-compiler broken-cuda clang nvcc-12.0
  nvcc-12.9 architectures oldest newest aarch64)
for check in "${checks[@]}"; do
  echo "== $check"
  case $check in
    wheel)
      GNNLAYERS_CUDA=ON pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir=build/wheel \
        --wheel-dir "$scratch" .
      install "$scratch"/*.whl
      main_job
      has "CUDA build .*CUTLASS"
      ;;
    sdist)
      archive=$(python -c "import scikit_build_core.build as b; print(b.build_sdist('$scratch'))" | tail -1)
      GNNLAYERS_CPU=ON install "$scratch/$archive"
      main_job
      ;;
    git)
      GNNLAYERS_CPU=ON install "git+file://$checkout"
      main_job
      ;;
    no-toolkit)
      # A PATH with every program but nvcc. ON stands in for the driver, which may be missing here.
      mkdir -p "$scratch/bin"
      for folder in ${PATH//:/ }; do
        find -L "$folder" -maxdepth 1 -type f ! -name nvcc -exec ln -s {} "$scratch/bin" \; 2>/dev/null || true
      done
      (unset CUDACXX CUDA_PATH && PATH=$scratch/bin GNNLAYERS_CUDA=ON install "$checkout")
      grep "nvidia/cu13/bin/nvcc" "$scratch/log"
      main_job
      has "CUDA build .*CUTLASS"
      ;;
    no-compiler)
      CXX=/bin/false install "$checkout"
      grep "without the CPU module" "$scratch/log"
      main_job
      has "install GCC or Clang"
      ;;
    broken-cuda)
      export CUDAFLAGS="-DkWarp=0" # which only the kernels stumble over
      if GNNLAYERS_CUDA=ON install_in broken >/dev/null; then echo "ON has passed" && false; fi
      GNNLAYERS_CUDA=AUTO install_in broken
      unset CUDAFLAGS
      grep "without the CUDA module" "$scratch/log"
      main_job
      has "cpu  *compiled kernels"
      ;;
    clang)
      CXX=${CLANG:-clang++} GNNLAYERS_CPU=ON GNNLAYERS_CUDA=OFF install_in clang
      main_job
      has "of torch's threads"
      run -m pytest --quiet -k "not narrower" "$checkout"/tests/{backend,primitives,ops,graph}
      ;;
    nvcc-*)
      fetch "$check" "cuda-version=${check#nvcc-}" cuda-nvcc-impl cuda-cudart-static cuda-cudart-dev cuda-cccl
      CUDACXX=$kept/$check/bin/nvcc GNNLAYERS_CUDA=ON GNNLAYERS_CUDA_ARCHS=${ARCHS:-90} install_in "$check"
      main_job
      has "CUDA build *CUDA ${check#nvcc-}"
      ;;
    architectures)
      GNNLAYERS_CUDA=ON GNNLAYERS_CUDA_ARCHS=${ARCHS:-75,80,100,120} install_in architectures
      main_job
      has "CUDA build .*CUTLASS"
      ;;
    oldest) suite_on oldest 3.10 "torch==2.8.*" "torch-geometric==2.7.*" ;;
    # PyG 2.8.1 runs on neither Python 3.15 nor torch 2.16.
    newest) suite_on newest 3.14 --upgrade "torch==2.15.*" torch-geometric ;;
    aarch64) scripts/check_aarch64.sh ;;
    *)
      echo "unknown check: $check" >&2
      exit 2
      ;;
  esac
done
