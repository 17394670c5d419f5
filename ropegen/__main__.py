from ropegen.cli import main

main(prog_name="ropegen")
