- id: opweld-check
  name: opweld check
  description: Check specs, and that they break nothing that opweld.lock records as released.
  entry: opweld check
  language: python
  files: (\.op|(^|/)opweld\.lock)$
  require_serial: true
- id: opweld-fmt
  name: opweld fmt
  description: Format specs.
  entry: opweld fmt
  language: python
  files: \.op$
