"""timm's schedulers, imported without the torchvision that the `timm` package requires."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

if "timm" not in sys.modules:
    sys.modules["timm"] = module_from_spec(find_spec("timm"))  # its `__init__` does not run
timm = import_module("timm.scheduler")
