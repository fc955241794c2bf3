# Zensical reads this file.
site_name: Batchwell
# docs/assemble.py fills this folder.
docs_dir: build/docs
site_dir: build/site
# The pages then open from their files too. Only the search needs a server.
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
extra_css: [style.css]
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
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - Start: index.md
  - tutorial.md
  - Guides:
      - guides/opening.md
      - guides/datasets.md
      - guides/loading.md
      - guides/transforms.md
      - guides/torchvision.md
      - guides/frameworks.md
      - guides/distributed.md
      - guides/windows.md
      - guides/audio.md
      - guides/video.md
      - guides/language-models.md
      - guides/science.md
      - guides/object-storage.md
      - guides/ray.md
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
      - formats/detection.md
      - formats/tables.md
      - formats/json.md
      - formats/parquet.md
      - formats/archives.md
      - formats/tfds.md
      - formats/records.md
      - formats/tokens.md
      - formats/packed-files.md
  - Reference:
      - guides/rules.md
      - guarantees.md
      - reference/dataset.md
      - reference/loader.md
      - reference/transforms.md
      - reference/options.md
      - reference/extensions.md
      - reference/limits.md
      - performance.md
      - architecture.md
      - development.md
