"""What may run on a device whose floats are not IEEE's. The embedded profile, as on PowerVR, may round toward zero.

There `exact.cl` rounds the epilogue's products in integers. Float sums stay on the device, since they are only close
anywhere. Any other float arithmetic could change an integer, so it is left to the CPU.
"""

from .spec import ClLaunchSpec


def needs_ieee_floats(launch: ClLaunchSpec) -> bool:
    macros = launch.macros
    if macros.get("in_float32") or macros.get("blends_floats"):
        return True
    if launch.sources[-1] == "elementwise":
        return macros["sums_floats"] and macros["is_float"]
    return any("float" in text for text in (*launch.sources, *macros.values()) if isinstance(text, str))
