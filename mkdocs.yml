site_name: Lightning Interventions
site_description: Learning rules, pruning, regrowth and noise for PyTorch Lightning, with exact resume
site_dir: build/site
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the theme's own fonts come from Google
  icon:
    logo: material/lightning-bolt
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [assets/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's rule, so that one link to a heading works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"`/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # reading the source is enough, and torch is not imported
            extensions: [scripts/griffe_layout.py]
            preload_modules: [callbacks]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_symbol_type_heading: true
            show_source: false
            show_bases: false # most are not public
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/ship-a-model.md
      - tutorials/compare-rules.md
      - tutorials/write-an-intervention.md
      - tutorials/write-a-rule.md
  - How-to:
      - LightningCLI: how-to/lightning-cli.md
      - Plain loops and Fabric: how-to/fabric.md
      - LoRA: how-to/lora.md
      - ONNX: how-to/onnx.md
      - Slurm: how-to/slurm.md
      - Moving from torch's pruning: migrating-from-torch-pruning.md
  - Guides:
      - Training and learning rules:
          - Training runs: training.md
          - Data: data.md
          - Learning rules: learning-rules.md
          - Baselines: baselines.md
          - Using a trained run: predicting.md
          - Sweeps: sweeps.md
          - Comparing runs: reports.md
          - The panel and its gate: panel.md
      - Pruning and other interventions:
          - Callbacks: callbacks.md
          - Pruning and shipping: pruning.md
          - Sparse kernels: sparse-kernels.md
          - The study: study.md
          - Evidence: evidence.md
      - Devices and resuming:
          - The strategy: strategy.md
          - GPUs: gpu.md
      - Quantum:
          - Quantum networks: quantum-networks.md
          - Quantum tasks: quantum.md
      - State machines:
          - Machine repair: repair.md
          - The repair controller: controller.md
  - Results:
      - Full-length runs: full-length.md
      - Measured results: results.md
      - Speed: speed.md
  - Reference:
      - Commands: reference.md
      - Python API:
          - api/pruning.md
          - api/callbacks.md
          - api/rules.md
          - api/strategy.md
          - api/runs.md
          - api/evidence.md
          - api/repair.md
          - api/quantum.md
      - formats.md
      - protocol.md
      - versions.md
      - citations.md
  - Contributing:
      - contributing.md
      - code-layout.md
