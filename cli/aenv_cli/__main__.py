from aenv_cli.main import main

main()
