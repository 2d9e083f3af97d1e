from autofit.cli.main import main

raise SystemExit(main())
