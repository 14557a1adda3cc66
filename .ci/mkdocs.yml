site_name: cellkeep
docs_dir: ../docs
site_dir: ../build/manual
theme:
  name: readthedocs
  highlightjs: false  # It would load from another site.
hooks:
  - link_examples.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - guides/agents.md
      - guides/models.md
      - guides/turns.md
      - guides/cells.md
      - guides/workflows.md
      - guides/values.md
      - guides/frameworks.md
      - guides/middleware.md
      - guides/shared-state.md
      - guides/testing.md
      - guides/integrations.md
      - guides/embedding.md
      - guides/front-ends.md
      - guides/inspector.md
      - guides/observing.md
      - guides/access.md
      - guides/deploying.md
      - guides/operating.md
      - guides/backups.md
      - guides/scaling.md
  - Reference:
      - Python API: reference/python.md
      - Operations: reference/operations.md
      - reference/protocol.md
      - Command line: reference/command-line.md
      - reference/limits.md
      - reference/file-format.md
      - reference/reliability.md
      - reference/performance.md
  - changelog.md
  - For contributors:
      - contributing.md
      - architecture.md
