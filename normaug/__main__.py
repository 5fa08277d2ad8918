from normaug.cli import main

main()
