"""The patches of Accelerate, Transformers and safetensors. `_rows` lists them."""
