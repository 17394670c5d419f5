- id: ropegen-check
  name: ropegen build --check
  description: Fails if the generated folder does not match the configuration.
  entry: ropegen build --check
  language: python
  pass_filenames: false
  always_run: true
