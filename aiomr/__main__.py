from aiomr.cli import main

raise SystemExit(main())
