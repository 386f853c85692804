from cxrd.cli import main

main()
