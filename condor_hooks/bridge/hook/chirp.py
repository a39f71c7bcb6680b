from condor_hooks.hook.chirp import assignment, relay, send

__all__ = ["assignment", "relay", "send"]
