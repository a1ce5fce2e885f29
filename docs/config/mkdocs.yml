# In a folder of its own, because MkDocs refuses a config that lies beside the pages.
site_name: rath
docs_dir: ..
site_dir: ../../site
exclude_docs: |
  /config/*
  !/config/tables.css
extra_css: [config/tables.css]
use_directory_urls: false  # So that the site can be read from disk.

theme:
  name: material
  font: false  # The site loads nothing from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_section_style: list
            extensions: [fields.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - demo.md
      - migrating.md
      - architecture.md
      - limits.md
      - development.md
  - Building:
      - workflows.md
      - sessions.md
      - tools.md
      - middleware.md
      - guardrails.md
      - file-search.md
      - mcp.md
      - events.md
      - testing.md
      - typing.md
      - session-layer.md
  - Long jobs:
      - long-runs.md
      - tool-search.md
      - code-mode.md
      - memory.md
      - skills.md
  - Whole applications:
      - support-app.md
      - research-agent.md
      - build-advisor.md
  - Routing:
      - routing.md
      - handoffs.md
      - classifier.md
      - traffic.md
      - example-files.md
      - evaluation.md
  - Models:
      - providers.md
      - vendors.md
      - hosted-tools.md
      - responses.md
      - local-model.md
  - Running:
      - durable-runs.md
      - conversations.md
      - approvals.md
      - store.md
      - rate-limits.md
      - telemetry.md
      - performance.md
  - Serving and chatting:
      - server.md
      - server-openai.md
      - server-ag-ui.md
      - server-mcp.md
      - server-runs.md
      - deployment.md
      - ui.md
      - cli.md
  - API reference:
      - reference/workflows.md
      - reference/sessions.md
      - reference/tools.md
      - reference/middleware.md
      - reference/providers.md
      - reference/routing.md
      - reference/runs.md
      - reference/serving.md
      - reference/events.md
      - reference/errors.md
      - reference/testing.md
      - reference/session-layer.md
