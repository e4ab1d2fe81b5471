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
  - Start:
      - Getting started: index.md
      - Coming from another library: coming-from.md
  - Data:
      - Arrays, frames and sequences: data.md
  - Kernels:
      - Rules and kernels: catalogue.md
      - Likelihood kernels: likelihood.md
  - Learning and prediction:
      - Fitting: learning.md
      - Prediction: prediction.md
      - Scale and devices: scale.md
      - Saving and loading: saving.md
  - Fisher kernels:
      - From a model to a kernel: fisher.md
      - Latent variables and NumPyro: latent.md
      - Ready models: models.md
  - Applications:
      - Estimates and standard errors: estimates.md
      - Kernel tests: tests.md
      - Networks and influence: networks.md
      - Other tools and plots: stack.md
  - Reference:
      - API: api.md
      - Precision, errors and compilation: precision.md
      - Limits: limits.md
      - Methods: methods.md
      - The file format: format.md
      - Accuracy: accuracy.md
      - Performance: performance.md
      - Design: design.md
