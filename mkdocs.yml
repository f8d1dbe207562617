site_name: opentps-stfrue
site_dir: build/manual
use_directory_urls: false  # so that it opens from disk
theme:
  name: readthedocs
  highlightjs: false  # which would come from the network
extra_css: [tables.css]
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - A first check: index.md
  - Using it:
      - gui.md
      - report.md
      - clinic.md
      - goals.md
      - goal-files.md
      - course.md
      - monte-carlo.md
      - fast.md
  - Your clinic:
      - commissioning.md
      - training.md
      - simulator.md
  - How it works:
      - method.md
      - starter.md
      - paper.md
  - Validation:
      - Overview: validation/index.md
      - Dose: validation/dose.md
      - The Monte Carlo engine: validation/monte-carlo.md
      - The fast engine: validation/fast-engine.md
      - Intervals and verdicts: validation/verdicts.md
      - The synthetic CT: validation/synthetic-ct.md
      - validation/paper.md
      - A clinic's files: validation/clinic-files.md
      - validation/speed.md
      - validation/gpu.md
  - Reference:
      - commands.md
      - python.md
      - formats.md
      - opentps.md
  - For developers:
      - development.md
      - test-data.md
      - architecture.md
