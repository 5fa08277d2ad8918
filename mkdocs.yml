site_name: normaug
site_description: Fast image noise augmentation with a configurable norm distribution
strict: true
use_directory_urls: false  # so that site/index.html opens without a server (search needs one)
hooks: [tools/site_hooks.py]
watch: [normaug, benchmarks/results, examples, CHANGELOG.md]
extra_css: [stylesheets/extra.css]

theme:
  name: material
  font: false  # web fonts would need a network connection
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.arithmatex: {generic: true}  # finds the formulas that the hooks convert to MathML
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [tools/site_hooks.py:ExampleSectionExtension]
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Tutorial: index.md
  - User guide:
      - Usage: usage.md
      - Noise types: noise-types.md
      - Recipes: recipes.md
      - Frameworks: frameworks.md
      - Migrating: migrating.md
      - Previews: previews.md
      - Noisy copies of a data set: apply.md
      - Measuring robustness: robustness.md
      - Distributions: distributions.md
  - Reference:
      - API: api.md
      - Detection rules: detection.md
      - Mathematics: mathematics.md
      - GPUs: gpu.md
      - Changelog: CHANGELOG.md
  - Benchmarks:
      - Training results: results.md
      - Results on photographs: photographs.md
      - Speed: speed.md
      - Running the benchmarks: benchmarks.md
      - Your own data: data.md
  - Development:
      - Maintaining: maintaining.md

# Detailed tables and example scripts, which the pages above link to.
not_in_nav: |
  /benchmarks/results/
  /examples/
