from fednode.cli.main import main

main()
