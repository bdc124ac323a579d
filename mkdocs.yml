site_name: Tilewright
site_description: A tile language in Python for fast NVIDIA GPU kernels
strict: true
use_directory_urls: false
hooks: [tools/manual_sources.py]
not_in_nav: /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [manual.css]
plugins: [search]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - Start here:
      - index.md
      - tutorials/first-kernel.md
      - tutorials/gemm-ladder.md
      - tutorials/attention.md
      - tutorials/finding-a-race.md
      - tutorials/finding-a-stall.md
      - tutorials/megakernel.md
      - tutorials/one-mma.md
      - guides/coming-from.md
  - Guides:
      - guides/tracing.md
      - guides/tiles.md
      - guides/pipeline.md
      - guides/warp-specialisation.md
      - guides/between-blocks.md
      - guides/simulator.md
      - guides/debugging.md
      - guides/torch.md
      - guides/dtensors.md
      - guides/arrays.md
      - guides/autotuning.md
      - guides/export.md
      - guides/distributed-kernels.md
      - guides/blackwell.md
      - guides/layouts.md
      - guides/atoms.md
  - Ops:
      - ops/index.md
      - ops/changing-shapes.md
      - ops/matmul.md
      - ops/quantized.md
      - ops/quantized-weights.md
      - ops/grouped-matmul.md
      - ops/moe.md
      - ops/mlp.md
      - ops/cross-entropy.md
      - ops/attention.md
      - ops/paged-attention.md
      - ops/accelerate.md
      - ops/transformers.md
      - ops/rows.md
      - ops/linear-attention.md
      - ops/delta-rule.md
      - ops/fft-conv.md
      - ops/sampling.md
      - ops/decoder.md
      - ops/distributed.md
  - Performance: performance.md
  - Reference:
      - reference/language.md
      - reference/vocabulary.md
      - reference/simulator.md
      - reference/timeline.md
      - reference/op.md
      - reference/tuning-and-export.md
      - reference/distributed-kernels.md
      - reference/tensor-memory.md
      - reference/targets.md
      - reference/command.md
      - reference/api.md
  - Internals:
      - architecture.md
      - internals/compiler.md
      - internals/runtime.md
      - internals/simulator.md
      - internals/new-op.md
      - internals/extending.md
      - internals/facts.md
  - Glossary: glossary.md
