"""`python -m ignite_lm.run`, and the console script `ignite-lm`."""

from ignite_lm.cli.main import main

if __name__ == "__main__":
    main()
