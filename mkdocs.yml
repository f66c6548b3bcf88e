site_name: ms_optim
site_description: Fused, mixed-precision optimizers for MindSpore
strict: true
use_directory_urls: false # So that the pages open from a folder, without a server.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/tools/hook.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/tools/extension.py]
            docstring_options: { warn_missing_types: false, returns_named_value: false, returns_multiple_items: false }
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            line_length: 80
extra_css: [site.css]
theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
nav:
  - Home: index.md
  - Start:
      - installing.md
      - toolkits.md
      - moving-from-mindspore.md
      - moving-from-torch.md
      - choosing.md
      - fine-tuning.md
      - muon.md
  - Train:
      - options.md
      - debugging.md
      - groups.md
      - schedules.md
      - recipes.md
      - averaging.md
      - precision.md
      - memory.md
      - checkpoints.md
      - exporting.md
      - gpu.md
      - ascend.md
      - several-devices.md
      - sparse.md
      - knowledge-graphs.md
      - object-detection.md
      - writing-a-rule.md
  - Reference: catalogue.md # The hook adds the generated pages.
  - About:
      - performance.md
      - architecture.md
      - changelog.md
      - contributing.md
