from unigemm.cli import main

main()
