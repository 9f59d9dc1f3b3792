from alh.cli import main

main()
