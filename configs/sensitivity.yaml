# How MASCOT depends on its three settings, each varied alone.
#   mfrec experiment configs/sensitivity.yaml [RATINGS --test FILE] --out DIR
name: Sensitivity of MASCOT
data:
  - synthetic: sample
config: mascot.yaml
variants:
  groups: {groups: [10, 100, 300]}
  threshold: {threshold: [2, 5, 20, 80]}
  sample_share: {sample_share: [0.01, 0.05, 0.25]}
seeds: [0, 1, 2]
