from outcrop.pipeline.cli import main

main()
