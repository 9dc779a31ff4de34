"""`python -m torch_mychip doctor`, and Tenon's other commands, for this device."""

import torch_tenon_vendor

torch_tenon_vendor.main()
