"""`python -m opentps_stfrue`, for launchers that take a module."""

from opentps_stfrue.cli import main

if __name__ == "__main__":
    main()
