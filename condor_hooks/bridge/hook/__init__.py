"""Where version 0.1.0 had the starter hook. Its processes look here after pip has upgraded the package.

Its supervisor copies the three scripts for each new slot, and the launchers that it has written into the slots'
folders import `steps` and `plugin`. A hook that was running while pip worked may yet import `chirp`.
"""
