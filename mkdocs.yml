site_name: riemkit
site_description: Optimization on Riemannian manifolds, for Keras 3, PyTorch and JAX
strict: true
# Links end in .html, so site/index.html opens from the disk without a server.
use_directory_urls: false
watch: [riemkit]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Getting started: index.md
  - Choosing: choosing.md
  - Guide:
      - Manifolds: manifolds.md
      - Statistics: statistics.md
      - Using a trained embedding: embeddings.md
      - Complex numbers: complex.md
      - Low rank: low-rank.md
      - Training: training.md
      - Layers: layers.md
      - Distributions: distributions.md
      - Hyperbolic networks: hyperbolic.md
      - Optimizers: optimizers.md
      - Sampling: sampling.md
      - PyTorch: pytorch.md
      - JAX, Optax and Flax: jax.md
      - Solvers: solvers.md
      - Convergence and compiling: convergence.md
      - Least squares: least-squares.md
      - Differentiable solves: differentiable-solves.md
      - Several devices and machines: distributed.md
      - Plots: plot.md
      - Precision and limits: limits.md
      - Performance: performance.md
  - Examples:
      - The WordNet example: wordnet.md
      - Link prediction: links.md
      - Pose graphs: pose-graphs.md
      - Networks on real data: examples.md
      - Notebooks: notebooks.md
  - Moving from:
      - tensorflow-riemopt: moving/tensorflow-riemopt.md
      - geoopt: moving/geoopt.md
      - Pymanopt: moving/pymanopt.md
  - API reference:
      - riemkit: reference/index.md
      - riemkit.manifolds: reference/manifolds.md
      - riemkit.distributions: reference/distributions.md
      - riemkit.variable: reference/variable.md
      - riemkit.layers: reference/layers.md
      - riemkit.optimizers: reference/optimizers.md
      - riemkit.torch: reference/torch.md
      - riemkit.optax: reference/optax.md
      - riemkit.solvers: reference/solvers.md
      - riemkit.numerics: reference/numerics.md
      - riemkit.plot: reference/plot.md
  - Architecture: architecture.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # Keeps accents, so that a link to a heading also works where Git hosts render the page.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            line_length: 88
            # The manifold protocol is for riemkit's own folders: see docs/architecture.md.
            filters:
              - "!^_"
              - "!^(is_builtin|implements|unchecked|shape_requirement|require_shape)$"
              - "!^(check_each_point|ensure_on_manifold|cast_point|origin_like|recenter)$"
              - "!^(factor_shape|map_factors|fused_kernel|tiled|has_tensor_parameters)$"
              - "!^(has_complete_exp|quick_dist|frame_shape|map_frame)$"
              - "!^(pairwise_dist2|log0_of_midpoints)$"
              - "!^(has_ambient_metric|needs_transport|damp_step|coordinate_units)$"
              - "!^(static_config|array_parameters|with_array_parameters)$"
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
