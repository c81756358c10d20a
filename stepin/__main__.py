from stepin.cli import main

main()
