# FORWARD
# ruff: noqa
from .sidecars.load_lists import MAX_ITEMS as MAX_ITEMS
from .sidecars.load_lists import LoadListItem as LoadListItem
from .sidecars.load_lists import LoadListName as LoadListName
from .sidecars.load_lists import LoadList as LoadList
from .sidecars.load_lists import LoadLists as LoadLists
from .sidecars.load_lists import decode as decode
from .sidecars.load_lists import most_apt as most_apt
from .sidecars.load_lists import LoadListItem as Item
from .sidecars.load_lists import LoadListName as ListName
