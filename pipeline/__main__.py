from outcrop.pipeline.cli.commands import main

main()
