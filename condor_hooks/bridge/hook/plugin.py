from condor_hooks.hook.plugin import main as main
