"""`python -m nemoserve` is the `nemoserve` command."""

from nemoserve.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
