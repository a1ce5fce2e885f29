# In a folder of its own, because MkDocs refuses a config that lies beside the pages.
site_name: rath
docs_dir: ..
site_dir: ../../site
exclude_docs: |
  /config/*
  !/config/tables.css
extra_css: [config/tables.css]
hooks: [search.py]

theme:
  name: material
  font: false  # The site loads nothing from the network.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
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
  - search:
      separator: '[\s\-.,:;()]+'  # With the dot, `Runner` matches `rath.Runner`.
  - offline  # So that the site can be read and searched from disk.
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
  - Overview: index.md
  - Tutorial:
      - tutorial/tutorial.md
      - tutorial/demo.md
      - tutorial/migrating.md
      - Whole applications:
          - tutorial/support-app.md
          - tutorial/research-agent.md
          - tutorial/build-advisor.md
  - Guides:
      - Building:
          - guides/workflows.md
          - guides/sessions.md
          - guides/tools.md
          - guides/middleware.md
          - guides/guardrails.md
          - guides/file-search.md
          - guides/mcp.md
          - guides/events.md
          - guides/testing.md
          - guides/typing.md
      - Routing:
          - guides/routing.md
          - guides/handoffs.md
          - guides/classifier.md
          - guides/traffic.md
          - guides/example-files.md
          - guides/evaluation.md
      - Models:
          - guides/providers.md
          - guides/vendors.md
          - guides/hosted-tools.md
          - guides/responses.md
          - guides/local-model.md
          - guides/rate-limits.md
      - Long jobs:
          - guides/long-runs.md
          - guides/tool-search.md
          - guides/code-mode.md
          - guides/memory.md
          - guides/skills.md
      - Running:
          - guides/durable-runs.md
          - guides/conversations.md
          - guides/approvals.md
          - guides/store.md
          - guides/telemetry.md
      - Serving and chatting:
          - guides/server.md
          - guides/server-openai.md
          - guides/server-ag-ui.md
          - guides/server-mcp.md
          - guides/server-runs.md
          - guides/deployment.md
          - guides/ui.md
  - Explanations:
      - explanation/concepts.md
      - explanation/limits.md
      - explanation/performance.md
      - explanation/architecture.md
      - explanation/development.md
  - Reference:
      - Building:
          - reference/workflows.md
          - reference/sessions.md
          - reference/tools.md
          - reference/middleware.md
          - reference/guardrails.md
          - reference/file-search.md
          - reference/mcp.md
          - reference/events.md
          - reference/testing.md
          - reference/typing.md
      - Routing:
          - reference/routing.md
          - reference/classifier.md
          - reference/traffic.md
          - reference/example-files.md
          - reference/evaluation.md
      - Models:
          - reference/providers.md
          - reference/responses.md
          - reference/local-model.md
          - reference/rate-limits.md
      - Long jobs:
          - reference/long-runs.md
          - reference/tool-search.md
          - reference/code-mode.md
          - reference/memory.md
          - reference/skills.md
      - Running:
          - reference/durable-runs.md
          - reference/approvals.md
          - reference/store.md
          - reference/telemetry.md
      - Serving and chatting:
          - reference/server.md
          - reference/server-openai.md
          - reference/server-ag-ui.md
          - reference/server-runs.md
          - reference/deployment.md
          - reference/ui.md
      - reference/cli.md
      - reference/session-layer.md
      - reference/build-advisor.md
  - API:
      - api/workflows.md
      - api/sessions.md
      - api/tools.md
      - api/middleware.md
      - api/providers.md
      - api/routing.md
      - api/runs.md
      - api/serving.md
      - api/events.md
      - api/errors.md
      - api/testing.md
      - api/session-layer.md
