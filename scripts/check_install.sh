#!/usr/bin/env bash
# Installs gnnlayers as a user would, and runs the main job outside the checkout.
#
#   scripts/check_install.sh [wheel] [sdist] [git] [torches] [no-toolkit]     by default, all
#
# It needs the environment that `make install` sets up, whose libraries it borrows. Each source
# install compiles the core again, and `torches` downloads three releases of torch, unless
# TORCH_FOLDERS lists folders that `pip install --target` has put them in.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
export PATH=$PWD/.venv/bin:$PATH
libraries=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() {
  rm -rf "$scratch/site"
  pip install --verbose --no-deps --target "$scratch/site" "$1" >"$scratch/log" 2>&1 ||
    { tail -n 50 "$scratch/log" && false; }
}

# Without the site module the editable install is out of sight, and only its libraries are in it.
run() (
  cd "$scratch"
  PYTHONPATH=$scratch/site:${torch_folder:+$torch_folder:}$libraries python -S "$@"
)

main_job() {
  run -m gnnlayers info | tee "$scratch/info"
  run -c '
import gnnlayers.train.cli
from gnnlayers._compiler import nvrtc
assert nvrtc._headers()
with gnnlayers.strict():
    job = ["fit", "--config=rgcn_umls", "--trainer.max_epochs=5", "--trainer.enable_progress_bar=false"]
    assert gnnlayers.train.cli.run(job)["test_mrr"] > 0.4
'
}

install_wheel() {
  compgen -G "$scratch/*.whl" >/dev/null || GNNLAYERS_CUDA=ON pip wheel --quiet --no-deps \
    --no-build-isolation -Cbuild-dir=build/wheel --wheel-dir "$scratch" .
  install "$scratch"/*.whl
}

checks=("$@")
[ $# -gt 0 ] || checks=(wheel sdist git torches no-toolkit)
for check in "${checks[@]}"; do
  echo "== $check"
  case $check in
    wheel)
      install_wheel
      main_job
      grep -q "CUDA build .*CUTLASS" "$scratch/info"
      ;;
    sdist)
      archive=$(python -c "import scikit_build_core.build as b; print(b.build_sdist('$scratch'))" | tail -1)
      install "$scratch/$archive"
      main_job
      ;;
    git)
      install "git+file://$checkout"
      main_job
      ;;
    torches)
      install_wheel
      if [ -z "${TORCH_FOLDERS:-}" ]; then
        for release in 2.11 2.13 2.14; do
          pip install --quiet --target "$scratch/torch-$release" "torch==$release.*"
          TORCH_FOLDERS+=" $scratch/torch-$release"
        done
      fi
      for folder in $TORCH_FOLDERS; do
        torch_folder=$folder main_job
      done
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
      grep -q "CUDA build .*CUTLASS" "$scratch/info"
      ;;
    *)
      echo "unknown check: $check" >&2
      exit 2
      ;;
  esac
done
