from resift.cli.app import main

main()
