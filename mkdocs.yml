# `fla-book site` completes this file with the chapters, KaTeX and the addresses, and builds it with Zensical.
site_name: fla_book
site_description: A workbook of GPU kernels for linear attention

nav:
  - Home: index.md
  - Chapters: []
  - Reference:
      - The rules, side by side: rules.md
      - Notation: notation.md
      - API: api.md
      - Using an RWKV-7 checkpoint: rwkv7.md
      - Hugging Face transformers: transformers.md
      - Performance: performance.md
      - Hardware and limits: hardware.md
      - Moving from fla: moving-from-fla.md
      - Commands: commands.md
      - Contributing: contributing.md

theme:
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.top
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: lucide/sun, name: Switch to the dark theme }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: lucide/moon, name: Switch to the light theme }

extra_css: [assets/book.css]
extra_javascript: [assets/maths.js]

markdown_extensions:
  - attr_list
  - md_in_html
  - tables
  - toc: { permalink: true, toc_depth: 4 }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search:
      # The default, less the underscore: a function's name is one word, which only its own heading has.
      separator: '[\s\-,:!=\[\]()\\"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [".."]
          options:
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
