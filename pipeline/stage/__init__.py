"""What a stage is to the engine: its protocol, what it is handed when it runs, and how its type is found."""
