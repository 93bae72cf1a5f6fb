# FORWARD
# ruff: noqa
from ..sidecars.shortcuts import VERSION as VERSION
from ..sidecars.shortcuts import NO_ENTRY as NO_ENTRY
from ..sidecars.shortcuts import MAX_FOR_A_CALL as MAX_FOR_A_CALL
from ..sidecars.shortcuts import Stage as Stage
from ..sidecars.shortcuts import ShortcutName as ShortcutName
from ..sidecars.shortcuts import Shortcuts as Shortcuts
from ..sidecars.shortcuts import seal as seal
from ..sidecars.shortcuts import unseal as unseal
from ..sidecars.shortcuts import is_sound as is_sound
