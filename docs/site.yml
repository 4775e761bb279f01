# The settings of the manual's site. `make docs` runs scripts/manual.py, which adds the menu.
site_name: cfinterp
use_directory_urls: false # so that site/index.html opens from disk

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
