from tailrace.server.cli import main

main()
