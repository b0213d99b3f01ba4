from admitq.cli import main

main()
