from condor_hooks.config import loading
from condor_hooks.protocol.messages import Description

NODE = Description(4, 8000, 1 << 20, "x86_64", "5.14", "sles", "15.4", "SLES 15", ["avx2"], False)
SITE = "CONDOR_HOOKS_SITE_MN_"
KNOBS = {
    "FULL_HOSTNAME": "bridge.example.org",
    "CONDOR_HOOKS_SITES": "mn",
    SITE + "LOGIN_HOSTS": "login1",
    SITE + "DIRECTORY": "/gpfs/x",
    SITE + "NODE_CPUS": "48",
    SITE + "NODE_MEMORY": "96000",
}


def bridge(other=None, **site_knobs):
    return loading.load({**KNOBS, **{SITE + name: value for name, value in site_knobs.items()}, **(other or {})})


def site(**knobs):
    return bridge(**{name: str(value) for name, value in knobs.items()}).hpc_sites["MN"]


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now
