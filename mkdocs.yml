site_name: gnnlayers
site_description: One line makes a PyTorch Geometric model faster, with the same numbers
site_dir: build/site
strict: true
hooks: [scripts/site_pages.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  anchors: warn
not_in_nav: /source/

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_toc_entry: false
            show_bases: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Start: index.md
  - Installing: install.md
  - Your case:
      - One large graph: large_graphs.md
      - Many small graphs: capture.md
      - Sampled neighborhoods: sampling.md
      - Many types: types.md
      - Your own layers: messages.md
      - Knowledge graphs: knowledge_graphs.md
      - Tables, with no Python: data.md
      - From DGL and others: migrating.md
  - Results:
      - Performance: performance.md
      - Times on a GPU: times_gpu.md
      - Times on a CPU: times_cpu.md
      - Accuracy: accuracy.md
      - Measuring: measuring.md
  - Reference:
      - Compared with PyG: pyg.md
      - Layers: layers.md
      - Ops: ops.md
      - Graphs: graph.md
      - Batches of graphs: loader.md
      - Training: training.md
      - Tasks: tasks.md
      - Predicting: predicting.md
      - Files: files.md
  - API:
      - gnnlayers: api/gnnlayers.md
      - gnnlayers.nn: api/nn.md
      - gnnlayers.ops: api/ops.md
      - gnnlayers.loader: api/loader.md
      - gnnlayers.models: api/models.md
      - gnnlayers.train: api/train.md
      - gnnlayers.compat: api/compat.md
  - Development:
      - Working on gnnlayers: development.md
      - Architecture: architecture.md
      - Kernels: kernels.md
      - Testing: testing.md
