"""The ways to take pages through a kernel. A pass gets the first of `DRIVERS` that suits it."""

from tiga.paging.passes.bound import BoundPass
from tiga.paging.passes.drivers.device_streams import DeviceStreams
from tiga.paging.passes.drivers.in_turn import InTurn
from tiga.paging.passes.drivers.one_page import OnePage
from tiga.paging.passes.drivers.side_by_side import SideBySide

DRIVERS: list[type[BoundPass]] = [OnePage, DeviceStreams, SideBySide, InTurn]
