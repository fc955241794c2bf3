site_name: Batchwell
strict: true
site_dir: build/site
# The pages then open from their files too. Only the search needs a server.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
hooks: [docs/hooks.py]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/
nav:
  - index.md
  - Guides:
      - guides/opening.md
      - guides/rules.md
      - guides/datasets.md
      - guides/loading.md
      - guides/transforms.md
      - guides/torchvision.md
      - guides/windows.md
      - guides/frameworks.md
      - guides/distributed.md
      - guides/ray.md
      - guides/object-storage.md
      - guides/recipes.md
      - guides/command-line.md
      - guides/migrating.md
      - guides/extending.md
  - Formats:
      - formats/hdf5.md
      - formats/hdf5-storage.md
      - formats/numpy.md
      - formats/zarr.md
      - formats/netcdf.md
      - formats/sparse.md
      - formats/images.md
      - formats/decoding.md
      - formats/patterns.md
      - formats/tables.md
      - formats/json.md
      - formats/detection.md
      - formats/parquet.md
      - formats/archives.md
      - formats/tfds.md
      - formats/records.md
      - formats/tokens.md
      - formats/packed-files.md
  - Reference:
      - reference/dataset.md
      - reference/loader.md
      - reference/transforms.md
      - reference/options.md
      - reference/extensions.md
      - guarantees.md
      - performance.md
      - architecture.md
      - development.md
      - glossary.md
