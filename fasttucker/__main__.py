from fasttucker.cli import main

main()
