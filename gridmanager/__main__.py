from gridmanager.cli.main import main

main()
