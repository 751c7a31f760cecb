from npusim.api.launcher import main, parse_args

_main = main

if __name__ == "__main__":
    main()
