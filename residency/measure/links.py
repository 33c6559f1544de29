"""The best that is known of a device's link, without measuring anything."""

from residency.core.costs import Costs, LinkRate
from residency.devices.discovery import find_link
from residency.measure.cache import cached
from residency.runtime.registry import DeviceOption, open_context


def link_rate(device: DeviceOption) -> LinkRate | None:
    context = open_context(device)
    if context.device.gpu.modelled:
        return LinkRate(Costs().link_rate, Costs().link_rate, "modelled")
    if (calibration := cached(context)) and calibration.gpu:
        up, down, both = calibration.gpu.pinned_rates
        return LinkRate(max(up, down), both, "calibrated")
    if (link := find_link(context.device.index)) is None:
        return None
    return LinkRate(link.rate, link.rate, f"PCIe {link.generation} ×{link.lanes}, nominal")
