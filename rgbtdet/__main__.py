from rgbtdet.cli import main

main()
