from passwright.cli import main

main()
