"""Is this proton plan still right for today's anatomy, and how sure are we?

The public names are listed in `__init__.pyi`. Each loads on first use, so that importing the package is instant.
"""

import lazy_loader

from opentps_stfrue.runtime import legacy_pickles as _legacy_pickles

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_legacy_pickles.register_legacy_classes()
