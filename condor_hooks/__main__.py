from condor_hooks.cli import main

raise SystemExit(main())
