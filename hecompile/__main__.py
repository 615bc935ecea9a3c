from hecompile.cli import main

main()
