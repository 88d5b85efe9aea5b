from rgbtdet.cli import program

program()
