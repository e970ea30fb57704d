from raygrad.cli.main import main

main()
