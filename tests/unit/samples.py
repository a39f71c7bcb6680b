from condor_hooks.bridge import settings
from condor_hooks.rendezvous.messages import Description

NODE = Description(4, 8000, 1 << 20, "x86_64", "5.14", "sles", "15.4", "SLES 15", ["avx2"], False)
SITE = "CONDOR_HOOKS_SITE_MN_"
KNOBS = {
    "FULL_HOSTNAME": "bridge.example.org",
    "CONDOR_HOOKS_SITES": "mn",
    SITE + "LOGIN_HOSTS": "login1",
    SITE + "DIRECTORY": "/gpfs/x",
}


def bridge(other=None, **site_knobs):
    return settings.load({**KNOBS, **{SITE + name: value for name, value in site_knobs.items()}, **(other or {})})


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now
