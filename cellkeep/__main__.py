from cellkeep._cli.main import main

main()
