from opweld.cli.app import main

main()
