site_name: lrkit
site_description: Learning-rate schedules, written once and exact in every framework.
use_directory_urls: false
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}
markdown_extensions: [pymdownx.superfences, pymdownx.highlight, tables]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - ideas.md
  - gallery.md
  - schedules.md
  - Frameworks: [pytorch.md, transformers.md, accelerate.md, lightning.md, optax.md, keras.md, sharding.md, changing-the-plan.md, convert.md]
  - Recipes: [wsd.md, lora.md]
  - Snapshots and averages: [snapshots.md, ensembles.md, averaging.md, preview.md]
  - Train: [training.md, data.md, export.md, language.md, paper.md]
  - Choose: [find.md, predict.md]
  - Check: [audit.md, logs.md]
  - Reference: [api.md, compatibility.md, formats.md, benchmarks.md]
