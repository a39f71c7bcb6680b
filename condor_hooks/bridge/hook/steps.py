from condor_hooks.hook.steps import main as main
