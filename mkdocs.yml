site_name: kmjax
theme: readthedocs
markdown_extensions: [tables]
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: alphabetical
nav:
  - index.md
  - catalogue.md
  - fisher.md
  - estimates.md
  - likelihood.md
  - models.md
  - networks.md
  - learning.md
  - prediction.md
  - tests.md
  - scale.md
  - data.md
  - precision.md
  - saving.md
  - stack.md
  - performance.md
  - accuracy.md
  - coming-from.md
  - design.md
  - api.md
