- id: opweld-check
  name: opweld check
  description: Check specs, and that they break nothing that opweld.lock records as released.
  entry: python -P -m opweld.cli.hook
  language: python
  files: \.op$
  always_run: true
  require_serial: true
- id: opweld-fmt
  name: opweld fmt
  description: Format specs.
  entry: opweld fmt
  language: python
  files: \.op$
