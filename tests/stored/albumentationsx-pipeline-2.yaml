__version__: 2.5.1
transform:
  __class_fullname__: Compose
  additional_targets: {}
  bbox_params: null
  frame_binding: null
  instance_binding: null
  is_check_shapes: true
  keypoint_params: null
  mask_interpolation: null
  p: 1.0
  save_applied_params: false
  seed: 7
  semantic_mask_label_mappings: null
  strict: false
  telemetry: true
  transforms:
  - __class_fullname__: normaug.albumentations.DecoupledNoise
    channel_axis: -1
    channels:
    - 0
    - 2
    clip: true
    grain:
    - 1.5
    - 2.0
    level_key: level
    mean: 0.05
    monochrome: true
    norm: chi
    p: 0.9
    sigma:
    - 0.1
    - 0.3
    value_range:
    - - -1.0
      - -2.0
      - -3.0
    - - 1.0
      - 2.0
      - 3.0
  - __class_fullname__: normaug.albumentations.DecoupledNoise
    clip: false
    grain: 1.0
    mean: 0.0
    monochrome: false
    norm: fixed
    p: 1.0
    sigma: 0.1
  - __class_fullname__: normaug.albumentations.DecoupledNoise
    clip: false
    grain: 1.0
    mean: 0.0
    monochrome: false
    norm: fixed
    p: 1.0
    sigma: 0.1
