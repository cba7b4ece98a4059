# The best of linear models, networks with hidden states and an E-TUNI, by their free run on held-out rows.
# delay, limits and feedthrough hold for them all. Any other setting asks for an E-TUNI, which a drawn plant gets too.
defaults:
  - etuni
  - _self_

_target_: torchznn.learning.fit
