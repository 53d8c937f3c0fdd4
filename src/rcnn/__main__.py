from rcnn.cli.app import main

main()
