"""The GPU configuration of a startd. The bridge writes it for a split node, and the agent for a connected one."""

from condor_hooks.common.text import assignment
from condor_hooks.protocol import gpu_ads
from condor_hooks.protocol.gpus import Survey

# The startd assigns any free GPU that is not offline, so all of those must be known to be healthy.
# A bare Id would first be sought in the slot and the job, which in a match spoils the lookups after it.
ONLY_HEALTHY = (
    "((TARGET.RequestGPUs ?: 0) <= 0 || (size(MY.AvailableGPUs) > 0) =!= true || "
    f'stringListSubsetMatch(join(",", evalInEachContext(string(Id), MY.AvailableGPUs)), MY.{gpu_ads.HEALTHY}) =?= true)'
)


def keeps_room(reserved: object) -> str:
    """The clause of START that keeps this many cores for each idle GPU, with their share of the memory and the disk.

    A slot that cannot be divided is kept whole.
    """
    cores = f"{reserved} * MY.GPUs"
    requests = {"Memory": "quantize(TARGET.RequestMemory, 128)", "Disk": "TARGET.RequestDisk"}  # as the startd rounds
    shares = [
        f"(MY.{name} - {request} < {cores} * MY.TotalSlot{name} / MY.TotalSlotCpus) =!= true"
        for name, request in requests.items()
    ]
    return (
        f"((TARGET.RequestGPUs ?: 0) > 0 || ({cores} > 0) =!= true || "
        f"MY.PartitionableSlot =?= true && MY.Cpus - (TARGET.RequestCpus ?: 1) >= {cores} && {' && '.join(shares)})"
    )


def configuration(survey: Survey, prefix: str, reserved_cpus: int) -> str:
    """Configuration text that adds to START and STARTD_ATTRS, and so must come after their definitions.

    The startd takes its devices from this when it starts, and all else at each reconfiguration too.
    """
    words = ["/usr/bin/printf", r"%s\n", *gpu_ads.lines(gpu_ads.resource(survey))]
    arguments = " ".join("'{}'".format(word.replace("'", "''").replace('"', '""')) for word in words)
    attributes = gpu_ads.node(survey, prefix)
    knobs = {
        "MACHINE_RESOURCE_INVENTORY_GPUs": f'"{arguments}"',
        "OFFLINE_MACHINE_RESOURCE_GPUs": ", ".join(gpu_ads.unhealthy(survey)),
        **attributes,
    }
    return (
        "".join(assignment(name, value) for name, value in knobs.items())
        + f"STARTD_ATTRS = $(STARTD_ATTRS) {' '.join(attributes)}\n"
        + f"START = ($(START)) && {ONLY_HEALTHY} && {keeps_room(reserved_cpus)}\n"
    )
