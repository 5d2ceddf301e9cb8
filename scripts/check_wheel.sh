#!/usr/bin/env bash
# Builds a wheel with the CUDA module, and runs the main job from it outside the checkout.
# Needs nvcc, and the environment that `make install` sets up.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
libraries=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

GNNLAYERS_CUDA=ON pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir=build/wheel \
  --wheel-dir "$scratch" .
pip install --quiet --no-deps --target "$scratch/site" "$scratch"/*.whl

# Without the site module the editable install is out of sight, and only its libraries are in it.
cd "$scratch"
export PYTHONPATH=$scratch/site:$libraries
python -S -m gnnlayers info | tee info
grep -q "CUDA build .*CUTLASS" info
python -S -c '
import gnnlayers.train.cli
with gnnlayers.strict():
    gnnlayers.train.cli.main(["fit", "--config", "rgcn_umls", "--trainer.enable_progress_bar=false"])
'
