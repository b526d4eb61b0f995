site_name: jitreplay
site_description: A fast, small and strict experience replay buffer for reinforcement learning
strict: true
use_directory_urls: false # so that the built pages work from a folder too
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  navigation_depth: 2
markdown_extensions:
  - pymdownx.highlight: { use_pygments: false }
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
nav:
  - Start:
      - Install and contents: index.md
      - Tutorial: tutorial.md
      - How do I...: how-to.md
      - Porting: porting.md
  - Agents:
      - Recipes: recipes.md
      - Examples: examples.md
      - Notebooks and plots: notebooks.md
      - Reproductions: reproductions.md
  - The buffer:
      - Calls, fields and batches: buffer.md
      - Samplers: samplers.md
      - Episodes and views: views.md
      - What is drawn and kept: choosing.md
      - Frames: frames.md
      - Values that vary in length: ragged.md
      - On-policy: on-policy.md
  - Disk and data:
      - Checkpoints: checkpoints.md
      - Datasets: datasets.md
      - Robot demonstrations: robots.md
      - Language models: language-models.md
      - Mixing: mixing.md
      - Coverage and audits: coverage.md
  - Scale:
      - Many processes: processes.md
      - The collector: collector.md
      - Ray: ray.md
      - GPUs and prefetching: gpu.md
  - Other libraries:
      - Equivalent calls: coming-from.md
      - Classic classes: classic.md
      - Gymnasium: gymnasium.md
      - PettingZoo and several agents: agents.md
      - Stable-Baselines3: sb3.md
      - TorchRL: torchrl.md
      - torch and JAX: torch.md
  - Your own:
      - Samplers: custom-samplers.md
      - Views: custom-views.md
      - Compiled loops: compiled.md
  - Reference:
      - API: api.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Testing: testing.md
      - The checkpoint format: format.md
      - Architecture: architecture.md
