"""The device's name in this process. C++ asks torch for it."""

import os

# Also the name under which stored data is filed, whatever the device is called.
DEFAULT = "tenon"
DEVICE = os.environ.get("TENON_DEVICE_NAME") or DEFAULT
